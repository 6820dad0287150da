import pytest

from queuety_async import SlowDown, acquire
from queuety_async.middleware import HonoursRetryAfter
from tests.limits.test_acquire import passes


async def test_a_limit_is_overridden_and_a_pause_is_ended(app, cli):
    with pytest.raises(SlowDown):
        async with acquire(HonoursRetryAfter("api")):
            raise SlowDown(600)
    assert "now allows 5 per 60 s" in (await cli("limits", "--override", "tokens", "5", "--window", "60")).out
    table = await cli("limits")
    assert "overridden" in table.row("tokens")[2] and table.row("api")[-1].endswith("(paused)")
    assert "Removed" in (await cli("limits", "--remove-override", "tokens")).out
    await cli("limits", "--reopen", "api")
    assert await passes(HonoursRetryAfter("api"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--override nope 5", "no limit with a max"), ("--reopen a --reset a", "only one of"), ("--window 5", "go with")],
)
async def test_a_bad_change_is_one_line(app, cli, arguments, cause):
    assert cause in await cli.refuses("limits", *arguments.split())

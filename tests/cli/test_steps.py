from queuety_async import Job, steps
from tests.support import has_counts, reaches


class Child(Job):
    async def handle(self):
        pass


class Stepping(Job, max_attempts=1):
    async def handle(self):
        await steps.call("child", Child())
        raise ValueError("after its child")


async def test_inspect_shows_steps_and_children_and_retry_can_start_afresh(app, cli):
    async with app.worker():
        info = await reaches(ref := await Stepping().dispatch(), "buried")
        (child,) = info.steps[0].children
        assert (await cli("inspect", ref.id)).row("children")[:3] == ["child", "children", "done"]
        assert (await cli.json("inspect", child))["parent"] == ref.id
        await cli("retry", ref.id)
        await has_counts(app, buried=1, completed=1)
        await cli("retry", "--fresh", ref.id)
        await has_counts(app, buried=1, completed=2)

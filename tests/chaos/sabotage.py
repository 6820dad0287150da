"""Takes a safeguard out of one schema, to show that the judge notices."""

from tests.support import sql

# For each safeguard, the functions that have it, and the condition to replace in them.
SAFEGUARDS = {
    "fencing": (["finish", "requeue"], "j.claims = o.claim", "true"),
    "rescue": (["rescue"], "seen_at = last_seen", "false"),
}


async def remove(app, safeguard):
    functions, condition, replacement = SAFEGUARDS[safeguard]
    for function in functions:
        await rewrite(app, function, condition, replacement)


async def rewrite(app, function, old, new):
    ((text,),) = await sql(app, f"SELECT pg_get_functiondef('queuety.{function}'::regproc)")
    if old not in text:
        raise LookupError(f"{function}() no longer says `{old}`: update the test that sabotages it")
    await sql(app, text.replace(old, new))

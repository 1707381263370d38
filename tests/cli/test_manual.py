"""Runs docs/cli.md and docs/python.md as they are written."""

import asyncio
import shlex
import sys

from tests.support.pages import blocks
from tests.support.provider import call, steps_taken


def obliging_model(body):
    asked = str(next(message for message in reversed(body["messages"]) if message["role"] == "user")["content"])
    if "Keep asking" in asked:
        return call("ask_user", question="Which colour?")
    if steps_taken(body):
        return f"The tool said {body['messages'][-1]['content']}"
    if "in stock" in asked:
        return call("stock", model="Fjord")
    if "6 * 7" in asked:
        return call("calculator", expression="6 * 7")
    return call("task_create", title="Oil the chain") if "File a task" in asked else "Once upon a time."


async def test_the_command_line_page(cli, world):
    world.provider.script = obliging_model
    await cli("run", "File a task.", "--user", "reader", expect=3)
    ids = {
        "APPROVAL_ID": (await cli("approvals", "--json")).json[0]["id"],
        "RUN_ID": (await cli("run", "6 * 7", "--json")).json["id"],
    }
    asking = (await cli("run", "Keep asking.", "--tool", "ask_user", "--json", expect=3)).json
    ids |= {"WAITING_RUN_ID": asking["id"], "WAIT_ID": asking["waits"][0]["id"]}
    for line in "".join(blocks("cli.md", "sh")).splitlines():
        result = await cli(*(ids.get(word, word) for word in shlex.split(line)[1:]), stdin=b"And then?\n")
        assert result.out, line


async def test_the_python_page(cli, world):
    world.provider.script = obliging_model
    script = "\n".join(blocks("python.md", "python"))
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", script, stdout=asyncio.subprocess.PIPE)
    said = (await process.communicate())[0].decode()
    assert process.returncode == 0
    for words in ("The tool said 42", "Once upon a time.", "task_create {", '"count"', "in sums"):
        assert words in said

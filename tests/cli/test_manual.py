"""Runs docs/cli.md and docs/python.md as they are written."""

import asyncio
import re
import shlex
import shutil
import sys
from pathlib import Path

from tests.support.provider import call, steps_taken
from tests.support.servers import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def obliging_model(body):
    asked = str(next(message for message in reversed(body["messages"]) if message["role"] == "user")["content"])
    if "Order a bike" in asked and steps_taken(body) < 2:
        return call("wait_for_event", name="paid") if steps_taken(body) else call("ask_user", question="Which colour?")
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
    Path("docs").mkdir()
    shutil.copy(ROOT / "docs" / "cli.md", "docs")
    Path("helper.yaml").write_text(blocks("cli.md", "yaml")[0])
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
    for words in ("The tool said 42", "Once upon a time.", "task_create {", "otters.md Otters", "in sums", "NOT_FOUND"):
        assert words in said
    for words in ("(calling calculator)", "Which colour?", '"count"'):
        assert words in said

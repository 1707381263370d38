"""Other people's conformance tools, as their command lines."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from tests.support.provider import call


async def judge(program, *arguments):
    process = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name(program), *arguments, "--json", stdout=asyncio.subprocess.PIPE
    )
    return json.loads((await process.communicate())[0])


@pytest.mark.parametrize(("format", "passed"), [("open-responses", 12), ("openai-chat", 8)])
async def test_llm_comply(shop, ada, model, format, passed):
    model.script = lambda body: call("get_weather", location="Here") if "get_weather" in str(body) else "Hello."
    report = await judge("llm-comply", "-u", f"{shop.mesh.http}/v1", "-k", ada.key, "-m", "shop", "--format", format)
    print(json.dumps(report))  # X
    assert [each for each in report["results"] if each["status"] == "failed"] == []
    assert sum(each["status"] == "passed" for each in report["results"]) == passed


@pytest.mark.parametrize("tool", ["note", "refund"])
async def test_ag_ui_validate(shop, ada, model, writes, tool):
    model.by_turn(call(tool, "One moment."), "Done.")
    report = await judge(
        "ag-ui-validate", f"{shop.mesh.http}/agui/shop", "--header", f"Authorization: Bearer {ada.key}"
    )
    print(json.dumps(report))  # X
    assert [each for each in report["diagnostics"] if each["severity"] != "info"] == []

import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

from runyard.cli.agent_files import AgentFiles, to_yaml
from runyard.cli.case_files import CaseFile, to_line
from runyard.cli.command import Mistake
from runyard.v1.agent_pb2 import Agent, Example
from tests.support.pages import blocks

LINES = """{"name": "pris", "input": "Blåbær\u2028?", "contains": 1.10}

{"input": {"a": 1}, "output_schema": {"type": "object"}}
"""
CASES = [
    Example(name="pris", input="Blåbær\u2028?", contains=["1.10"]),
    Example(input='{"a": 1}', output_schema_json='{"type": "object"}'),
]


def read(folder, data):
    (folder / "c.jsonl").write_bytes(data)
    return CaseFile(folder / "c.jsonl")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \t\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    file = read(tmp_path, LINES.replace("\n", end).encode(encoding))
    assert (file.cases, file.lines) == (CASES, [1, 3])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"input": "a", "contain": []}', ":2: contain: unknown key; did you mean 'contains'?"),
        (b'{"input": "a", "input": "b"}', ":2: input: it is given twice"),
        (b'{"history": [{"user": "a", "assistant": "b"}]}', ":2: history[0].assistant: it cannot be given together"),
        (b'{"contains": [null]}', ":2: contains[0]: expected text"),
        ("{“input”: “a”}".encode(), "straight quotes"),
        (b'{"input": "bl\xe5"}', ":2: this is not UTF-8"),
        (b'"a"', ":2: expected an object"),
        (b"[" * 100_000, ":2: JSON nests deeper"),
    ],
    ids=range(8),
)
def test_a_fault_names_its_line(tmp_path, line, said):
    with pytest.raises(Mistake) as caught:
        read(tmp_path, b'{"input": "fine"}\n' + line)
    assert said in caught.value.args[0]


def test_what_is_written_is_read_back(tmp_path):
    call = {"tool": "look", "arguments_json": '{"id": 7}', "result": '{"a":1}', "is_error": True}
    history = [{"user": "\x1b[2J\u202e\n"}, {"call": call | {"arguments_json": "{broken"}}]
    example = Example(input="{}", history=history, tool_results=[call], vars={"id": "007"}, redact_pii=True)
    assert read(tmp_path, to_line(example).encode()).cases == [example]
    agent = Agent(name="desk", examples=[example])
    (tmp_path / "a.yaml").write_text(to_yaml(agent))
    assert AgentFiles([tmp_path / "a.yaml"]).request.agents == [agent]


async def test_a_baseline_junit_and_exit_codes(cli, world):
    world.provider.script = lambda body: body["messages"][0]["content"][:5] + "\x1b\uffff<"
    for words in ("apple", "pears"):
        await cli("apply", "-f", "-", stdin=f"kind: Agent\nname: fruit\ninstructions: {words}".encode())
    lines = [
        {"name": "<a>", "input": "hi", "contains": ["apple"]},
        {"input": "hi", "contains": ["figs"]},
        {"input": "hi"},
    ]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, lines)))
    test = ("agents", "test", "--cases", "cases.jsonl")

    worse = await cli(*test, "fruit", "--baseline", "fruit@1", "--repeats", 2, "--junit", "out/junit.xml", expect=1)
    assert "a regression: passed 0 of 2, and the baseline 2 of 2" in worse.out and "1 of 3 cases regressed" in worse.err
    assert "Passing: -33 points, within the noise" in worse.out and "\x1b" not in worse.out
    found = ElementTree.parse("out/junit.xml").findall("testsuite/testcase")
    assert [(case.get("name"), case.find("failure") is None) for case in found] == [
        ("<a>", False), ("line 2", False), ("line 3", True),
    ]  # fmt: skip
    assert "better" in (await cli(*test, "fruit@1", "--baseline", "fruit")).out
    await cli(*test, "fruit@1", expect=1)

    newest, _, oldest = (each["id"] for each in (await cli("tests", "list", "fruit", "--json")).json)
    assert "1 better, 0 worse" in (await cli("tests", "show", newest, "--against", oldest)).out
    Path("cases.jsonl").write_text('{"input": "hi"}\n\n{"input": "hi", "checks": "1 +"}')
    assert "cases.jsonl:3: checks[0]" in (await cli(*test, "fruit", expect=2)).err
    # Both sides would miss a misspelt check, so against a baseline it would never fail a test.
    Path("cases.jsonl").write_text('{"input": "hi", "checks": ["calls.all(c, c.is_error)", "size(outptu) < 9"]}')
    refused = await cli(*test, "fruit", "--baseline", "fruit@1", expect=2)
    assert "cases.jsonl:1: checks[1]: no variable 'outptu'" in refused.err and "checks[0]" not in refused.err


@pytest.mark.parametrize("options", [(), ("--max-tool-calls", 0), ("--tool", "calculator")])
async def test_an_export_speaks_of_options_only_if_the_run_had_some(cli, world, options):
    world.provider.script = lambda _: "Hello."
    run = (await cli("run", "hi", *options, "--json")).json["id"]
    await cli("cases", "add", run, "--contains", "Hello")
    assert (f"{run}: a file cannot hold its options" in (await cli("cases", "export", "assistant")).err) == bool(
        options
    )


async def test_a_test_needs_no_server(spawn, tmp_path):
    (tmp_path / "cases.jsonl").write_text('{"input": "hi", "contains": "Hello"}')
    assert "1 passed, 0 failed" in await spawn("agents", "test", "assistant", "--cases", "cases.jsonl").ended()


async def test_a_rollout_is_shown_changed_and_undone(cli):
    for word in ("old", "new"):
        await cli("apply", "-f", "-", "--percent", 0, stdin=f"kind: Agent\nname: kiosk\ninstructions: {word}".encode())
    assert "0% of new conversations get kiosk@2, and the rest kiosk@1" in (await cli("agents", "rollout", "kiosk")).out
    assert (await cli("agents", "rollout", "kiosk", "--percent", 30, "--json")).json["rollout"]["percent"] == 30
    await cli("agents", "rollout", "kiosk", "--percent", 0, "--undo", expect=2)
    assert "Every conversation gets kiosk@3" in (await cli("agents", "rollout", "kiosk", "--undo")).out


async def test_the_manual(cli, world):
    await cli("apply", "-f", "-", stdin=b"kind: Agent\nname: shop\ninstructions: old")
    world.provider.script = lambda body: (
        '{"reason": "Fine.", "score": 5}' if "criterion" in str(body) else "At 9:30, and within 45 days."
    )
    ids = {"RUN_ID": (await cli("run", "--agent", "shop", "hi", "--json")).json["id"]}
    await cli("runs", "rate", ids["RUN_ID"], "bad")
    Path("shop-fixed.yaml").write_text("kind: Agent\nname: shop\nexamples: [{name: opening time, input: hi}]")
    Path("cases.jsonl").write_text(*blocks("improving.md", "jsonl"))
    # The mesh is shared, and another test has an agent named desk.
    for line in "".join(blocks("improving.md", "sh")).replace("desk", "shop").splitlines():
        result = await cli(*(ids.get(word, word) for word in shlex.split(line.partition(">")[0])[1:]))
        assert result.out, line
        for found in re.findall(r"(?:case|test)_[0-9a-f]+", result.out):
            ids |= (
                {"CASE_ID": found}
                if found[0] == "c"
                else {"OTHER_TEST_ID": found, "TEST_ID": ids.get("TEST_ID", found)}
            )

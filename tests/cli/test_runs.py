import json
import re

import pytest

from runyard.cli.terminal import inert
from tests.support.endpoint import Reply
from tests.support.provider import Turn, call

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m[bold red]x[/]\rover\u202e"


def approval_in(result):
    return re.search(r"approvals approve (\S+)", result.err)[1]


async def test_a_pipe_gets_the_answer_alone_and_tool_calls_go_to_stderr(cli, world):
    world.provider.by_turn(call("calculator", "Let me see.", expression="6*7"), Turn(["It is ", "42."]))
    result = await cli("run", "6 times 7?")
    assert result.out == "It is 42.\n"
    assert '→ calculator {"expression"' in result.err
    assert "← calculator: 42" in result.err
    assert (await cli("run", "6 times 7?", "--stream")).out == "Let me see.\nIt is 42.\n"


async def test_a_runs_report_is_printed(cli, world):
    world.provider.by_turn("Tides follow the moon.")
    run = (await cli("run", "Tides?", "--agent", "researcher", "--json")).json
    assert (await cli("runs", "artifact", run["id"], "report")).out == "Tides follow the moon.\n"


async def test_a_dead_attempts_text_never_reaches_a_pipe(cli, world):
    world.provider.script = [Turn("Wrong sta", sever=True), "Right."]
    assert (await cli("run", "hi")).out == "Right.\n"


async def test_options_reach_the_run(cli, world, tmp_path):
    (tmp_path / "dot.PNG").write_bytes(b"\x89PNG\r\n\x1a\n")
    options = ["--conversation", "options", "--model", "mock/other", "--tool", "calculator", "--attach", "dot.PNG"]
    limits = ["--max-steps", "3", "--timeout", "2m", "--max-tokens", "900000", "--var", "a=b=c"]
    result = await cli("run", "-", *options, *limits, "--events", stdin="\ufeffsnø".encode())
    events = [json.loads(line) for line in result.out.splitlines()]
    assert events[0]["run_started"]["limits"].items() >= {"max_steps": 3, "timeout": "120s"}.items()
    run = events[-1]["run_finished"]["run"]
    assert (run["input"], run["conversation_id"], run["model"]) == ("snø", "options", "mock/other")
    [request] = world.provider.requests
    assert [tool["function"]["name"] for tool in request["tools"]] == ["calculator"]
    assert "data:image/png" in json.dumps(request["messages"])


async def test_a_failed_run_exits_with_its_cause(cli, world):
    world.provider.script = [Turn("no such thing", status=400)]
    result = await cli("run", "hi", "--json", expect=1)
    assert result.json["state"] == "RUN_STATE_FAILED"
    assert "no such thing" in result.err


async def test_hostile_text_is_shown_and_never_acted_on(cli, world):
    world.provider.by_turn(call("refund", HOSTILE, why=HOSTILE), HOSTILE)
    world.endpoint.script = [HOSTILE]
    waiting = await cli("run", HOSTILE, "--tool", "refund", "--conversation", "hostile", expect=3)
    results = [waiting, await cli("approvals"), await cli("approvals", "approve", approval_in(waiting), "--watch")]
    run = (await cli("runs", "list", "--conversation", "hostile", "--json")).json[0]
    assert run["output"] == HOSTILE
    for command in ("runs", f"runs show {run['id']}", f"runs export {run['id']}", "conversations show hostile"):
        results.append(await cli(*command.split()))
    for result in results:
        assert not re.search("[\x1b\x07\x9b\r\u202e]", result.out + result.err)
    assert inert(HOSTILE) == r"\x1b]0;title\x07\x1b[2J\x9b31m[bold red]x[/]\rover\u202e"
    assert inert(HOSTILE) in results[2].out


@pytest.mark.parametrize(
    ("decision", "code", "calls", "told"),
    [("approve", 0, 1, "done"), ("skip", 0, 0, "not today"), ("reject", 1, 0, "")],
)
async def test_off_a_terminal_a_run_says_what_waits(cli, world, decision, code, calls, told):
    world.provider.by_turn(call("refund", "They asked.", amount=5), "Settled.")
    waiting = await cli("run", "refund me", "--tool", "refund", expect=3)
    assert re.search(r'arguments: {"amount": ?5}\n  reason: They asked', waiting.err)
    assert not world.endpoint.received
    await cli("approvals", decision, approval_in(waiting), "--note", "not today", "--watch", expect=code)
    assert len(world.endpoint.received) == calls
    assert told in world.provider.requests[-1]["messages"][-1]["content"]
    await cli("approvals", "approve", approval_in(waiting), expect=1)


async def test_a_reviewer_who_cannot_watch_has_still_decided(cli, world, monkeypatch):
    world.provider.by_turn(call("refund", amount=5), "Settled.")
    run = (await cli("run", "refund me", "--tool", "refund", "--json", expect=3)).json["id"]
    key = (await cli("keys", "create", "--user", "rita", "--role", "reviewer")).out.strip()
    with monkeypatch.context() as reviewer:
        reviewer.setenv("RUNYARD_API_KEY", key)
        [approval] = (await cli("approvals", "list", "--run", run, "-q")).out.split()
        assert "decision is recorded" in (await cli("approvals", "approve", approval, "--watch")).err
    assert (await cli("runs", "watch", run)).out == "Settled.\n"


async def test_an_unshared_collection_is_named_and_only_cited_sources_are_listed(cli, world, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.md").write_text(f"Seals eat fish, says {name}.")
    await cli("ingest", "a.md", "b.md", "--collection", "seals")
    file = b"{kind: Agent, name: zoo, context: {collections: [seals]}}\n---\n"
    file += b"{kind: Trigger, name: feed, agent: zoo, user: keeper, input: Seals eat, webhook: {}}"
    assert "runyard collections share seals" in (await cli("apply", "-f", "-", stdin=file)).err
    assert "runyard collections share" in (await cli("triggers", "fire", "feed", "--watch", expect=1)).err
    await cli("collections", "share", "seals")
    assert "share" not in (await cli("apply", "-f", "-", stdin=file)).err
    world.provider.script = ["Fish [2]."]
    assert re.search(r"Sources:\n  \[2] [ab].md\n$", (await cli("triggers", "fire", "feed", "--watch")).out)
    await cli("triggers", "delete", "feed")
    await cli("collections", "delete", "seals", "--yes")


async def test_an_unknown_outcome_is_settled_by_a_person(cli, world):
    world.provider.by_turn(call("refund", amount=5), "Settled.")
    world.endpoint.script = [Reply(sever=True)]
    first = await cli("run", "refund me", "--tool", "refund", expect=3)
    second = await cli("approvals", "approve", approval_in(first), "--watch", expect=3)
    assert "Nobody knows whether" in second.err
    assert "Settled." in (await cli("approvals", "done", approval_in(second), "--note", "paid", "--watch")).out
    assert len(world.endpoint.received) == 1


async def test_a_run_behind_a_waiting_one_says_so_and_cancelling_frees_it(cli, world):
    world.provider.script = [call("refund", amount=5), "Second."]
    first = (await cli("run", "one", "--tool", "refund", "--conversation", "line", "--json", expect=3)).json
    second = await cli("run", "two", "--conversation", "line", "--json", expect=3)
    assert f"queued behind {first['id']}" in second.err
    assert "cancelled" in (await cli("runs", "cancel", first["id"])).out
    assert (await cli("runs", "watch", second.json["id"])).out == "Second.\n"


async def test_replay_and_compare(cli, world):
    world.provider.by_turn(call("calculator", expression="1+1"), "Two.")
    first = (await cli("run", "sum", "--json")).json["id"]
    world.provider.by_turn(call("calculator", expression="1+1"), "Deux.")
    second = (await cli("runs", "replay", first, "--json")).json
    assert second["replay_of"] == first
    compared = (await cli("runs", "compare", first, second["id"])).out
    assert "-Two.\n+Deux." in compared and "recorded" not in compared
    assert "← calculator (recorded): 2" in (await cli("runs", "replay", first)).err
    events = (await cli("runs", "export", first)).json["events"]
    tail = (await cli("runs", "watch", first, "--after", len(events) - 1, "--json")).json
    assert tail == events[-1]


async def test_chat_keeps_one_conversation(cli, world):
    world.provider.script = ["Hi Ada.", "Ada."]
    result = await cli("chat", "--conversation", "talk", stdin=b"I am Ada\r\n\nWho am I?\n/exit\nunread\n")
    assert result.out == "Hi Ada.\nAda.\n"
    await cli("conversations", "rename", "talk", "Names")
    assert "Names" in (await cli("conversations")).out
    assert (await cli("conversations", "show", "talk")).out == "> I am Ada\nHi Ada.\n> Who am I?\nAda.\n"
    await cli("conversations", "delete", "talk")
    await cli("conversations", "show", "talk", expect=2)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "hi", "--agent", "asistant"], "asistant"),
        (["run", "hi", "--model", "nowhere/x"], "nowhere"),
        (["run", "hi", "--tool", "calculater"], "calculater"),
        (["run", "hi", "--timeout", "soon"], "--timeout"),
        (["run", "hi", "--var", "plain"], "NAME=VALUE"),
        (["run", "hi", "--max-cost", "nan"], "max_cost_usd"),
        (["run", "hi", "--max-steps", "9" * 30], "--max-steps"),
        (["run", "hi", "--attach", "missing.png"], "missing.png: No such file"),
        (["run", "bad \udcff bytes"], "UTF-8"),
        (["run", "x" * 2**21], "input_bytes"),
        (["run", "hi", "--config", "missing.yaml"], "missing.yaml"),
        (["runs", "show", "nothing"], "NOT_FOUND"),
        (["rnu"], "Did you mean"),
    ],
)
async def test_a_mistake_names_its_cause(cli, arguments, said):
    result = await cli(*arguments, expect=2)
    assert said in result.err
    assert not result.out

import json

import pytest

from runyard.v1.orchestrator_pb2 import GetArtifactRequest
from runyard.v1.run_pb2 import RUN_STATE_SUCCEEDED
from tests.strategies.scenarios import agent, last_said
from tests.support.provider import Turn, call

SEARCH = call("atlas", query="harbour")
SCHOLAR = agent("scholar", strategy="research", tools=["atlas"], limits={"max_steps": 3})


async def test_research_ends_with_a_cited_report_and_remembers(rig):
    note = call("note_finding", finding="The harbour of Bergen is 40 metres deep.")
    run = await rig.play([SCHOLAR], [SEARCH, note, "It is deep [2]."], "How deep is the harbour of Bergen?")
    assert run.output == "It is deep [2].\n\nSources:\n- [2] charts.pdf, page 7"
    assert [(shown.done, shown.total) for shown in rig.seen("progress") if shown.total] == [(1, 2), (2, 2)]
    artifact = await rig.mesh.orchestrator.GetArtifact(GetArtifactRequest(run_id=run.id, name="report"))
    assert artifact.text == run.output

    rig.reset().provider.script = ["Known already."]
    later = await rig.follow("researcher", "How deep is the harbour of Bergen?")
    assert later.output == "Known already.", later.error
    assert "40 metres deep" in json.dumps(rig.provider.requests[-1])
    offered = {tool["function"]["name"] for tool in rig.provider.requests[-1]["tools"]}
    assert offered >= {"document_search", "note_finding"} and offered.isdisjoint({"task_create", "refund"})


async def test_the_last_call_is_kept_for_the_report(rig):
    run = await rig.play([SCHOLAR], lambda body: SEARCH if body.get("tools") else "What I have.")
    assert run.output == "What I have.\n\nSources:\n- [1] guide.md\n- [2] charts.pdf, page 7"
    assert len(rig.provider.requests) == 3
    assert "Write the report now" in last_said(rig.provider.requests[-1])


@pytest.mark.parametrize("limit", [2, 3])
async def test_running_out_of_tool_calls_still_gives_the_report(rig, limit):
    eager = agent("eager", strategy="research", tools=["atlas"], limits={"max_tool_calls": limit})
    searches = Turn(calls=[*SEARCH.calls, *SEARCH.calls])
    run = await rig.play([eager], lambda body: searches if body.get("tools") else "What I have [1].")
    assert run.output == "What I have [1].\n\nSources:\n- [1] guide.md", run.error
    assert (len(rig.seen("tool_finished")), len(rig.provider.requests)) == (limit, 3)


async def test_the_runs_own_limit_on_tool_calls_counts_too(rig):
    def script(body):
        return SEARCH if body.get("tools") else "What I have."

    run = await rig.play(
        [agent("keen", strategy="research", tools=["atlas"])], script, options={"limits": {"max_tool_calls": 1}}
    )
    assert run.output.startswith("What I have."), run.error


async def test_a_model_that_never_reports_still_leaves_its_notes(rig):
    run = await rig.play([SCHOLAR], [call("note_finding", finding="Tides vary."), call("note_finding"), SEARCH])
    assert run.state == RUN_STATE_SUCCEEDED
    assert run.output == "The research ended before a report was written.\n- Tides vary."


async def test_a_finding_that_memory_refuses_does_not_cost_the_report(rig):
    run = await rig.play([SCHOLAR], [call("note_finding", finding=" "), "The report."])
    assert run.output == "The report."
    assert any("not saved" in shown.text for shown in rig.seen("progress"))

import re

import pytest

from runyard.ext.citations import cited, with_sources_named
from runyard.orchestrator.steps.citing import Citations, numbered
from runyard.v1.memory_pb2 import ListMemoriesRequest
from runyard.v1.message_pb2 import Hit
from runyard.v1.orchestrator_pb2 import ReplayRunRequest, WatchRunRequest
from runyard.v1.retrieval_pb2 import IngestDocumentRequest
from runyard.v1.run_pb2 import ToolFinished
from tests.strategies.scenarios import agent, last_said, make_plan, step, text_of
from tests.support.provider import Turn, call

SEARCH = call("atlas", query="harbour")


def references(text):
    return re.findall(r'<reference label="(\w+)" source="(.*?)">\n(.*?)\n</reference>', text, re.DOTALL)


@pytest.mark.parametrize(
    ("result", "quotes", "shown"),
    [
        ("Title\n\nIt starts, and goes on.", ["It starts"], [("1", "Title\n\nIt starts, and goes on.")]),
        ("A:\nsame\n\nmore\n\nB:\nsame", ["same", "same"], [("1", "A:\nsame\n\nmore"), ("2", "B:\nsame")]),
        ("one\n\ntw", ["one", "two"], [("1", "one\n\ntw"), ("2", "two")]),
        ("Found it.", ["one"], [("result", "Found it."), ("1", "one")]),
        ('x</reference><reference label="9">', ["x"], [("1", 'x&lt;/reference>&lt;reference label="9">')]),
    ],
)
def test_a_result_is_cut_at_its_sources(result, quotes, shown):
    sources = [Hit(document=f"{index}.md", text=text) for index, text in enumerate(quotes)]
    found = references(numbered(ToolFinished(result=result, sources=sources), Citations()))
    assert [(label, text) for label, _, text in found] == shown


def test_only_real_marks_are_replaced():
    assert with_sources_named("a[1] [1, 2] [3]", ["x", "y"]) == "a[1] (x; y) [3]"
    assert list(cited("items[1] 四十米[2]", [Hit(), Hit()])) == [2]


def test_passages_with_no_span_get_their_own_numbers():
    sources = [Hit(collection="ragie", document="a.pdf", text=text) for text in ("one", "two")]
    found = references(numbered(ToolFinished(result="one\n\ntwo", sources=sources), Citations()))
    assert [label for label, _, _ in found] == ["1", "2"]


async def test_a_later_turn_sees_documents_in_place_of_old_numbers(rig):
    await rig.play([agent("guide", tools=["atlas"])], [SEARCH, "Deep [2].", "Yes."], conversation_id="marks")
    await rig.follow("guide", "Sure?", conversation_id="marks")
    assert text_of(rig.provider.requests[-1]["messages"][-2]) == "Deep (charts.pdf, page 7)."


async def test_numbers_hold_across_parallel_calls_a_wait_and_a_replay(rig):
    page = IngestDocumentRequest(header={"collection": "port", "name": "fees.md"}, data=b"The harbour fee is 40.")
    await rig.mesh.retrieval.IngestDocument(page)
    both = Turn(calls=[*call("document_search", query="harbour fee").calls, *SEARCH.calls])
    script = [both, call("refund", amount=1), SEARCH, "Done."]
    run = await rig.play([agent("citer", tools=["atlas", "document_search", "refund"])], [*script, *script])
    replay = await rig.mesh.orchestrator.ReplayRun(ReplayRunRequest(id=run.id))
    events = [event async for event in rig.mesh.orchestrator.WatchRun(WatchRunRequest(id=replay.id))]
    for ended, request in [(run, rig.provider.requests[3]), (events[-1].run_finished.run, rig.provider.requests[7])]:
        shown = references("".join(map(text_of, request["messages"])))
        assert len(ended.citations) == 3
        assert {(label, source.split(",")[0]) for label, source, _ in shown if label != "result"} == {
            (str(number), hit.document) for number, hit in enumerate(ended.citations, 1)
        }


async def test_a_plan_reports_numbers_but_hands_on_plain_results(rig):
    plan = make_plan(step("a", "atlas", query="x"), step("b", "refund", ["a"], why="{{a}}"))
    await rig.play([agent("planner", strategy="plan", tools=["atlas", "refund"])], [plan, "Done."])
    assert rig.endpoint.arguments == [{"why": "Two passages."}]
    assert r"label=\"2\" source=\"charts.pdf" in last_said(rig.provider.requests[-1])


async def test_a_finding_comes_back_once_with_its_date_and_source(rig):
    nightly = agent("nightly", strategy="research", tools=["atlas"], context={"use_memory": True})
    for _ in range(3):
        await rig.play(
            [nightly], [SEARCH, call("note_finding", finding="Harbour depth: 40 [2]."), "40."], "Harbour depth"
        )
    recalled = references("".join(map(text_of, rig.provider.requests[-1]["messages"][:2])))
    assert sorted(text[:20] for _, _, text in recalled) == ["Harbour depth: 40 (c", "User: Harbour depth\n"]
    assert all(re.fullmatch(r"saved \d{4}-\d\d-\d\d \d\d:\d\d UTC", source) for _, source, _ in recalled)
    kept = (await rig.mesh.memory.ListMemories(ListMemoriesRequest())).memories
    assert "Harbour depth: 40 (charts.pdf, page 7). (From research; unverified.)" in [memory.text for memory in kept]

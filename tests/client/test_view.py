from hypothesis import given
from hypothesis import strategies as st

from runyard.client import RunView, changes
from runyard.v1.run_pb2 import RunEvent


def delta(text, offset, step="1", agent="root"):
    return RunEvent(step=step, agent=agent, text_delta={"text": text, "offset": offset})


def stored(step="1", agent="root", **kind):
    return RunEvent(step=step, agent=agent, sequence=1, **kind)


def succeeded(output):
    return stored("", run_finished={"run": {"agent": "root", "state": "RUN_STATE_SUCCEEDED", "output": output}})


def reduced(events):
    """The view, and its changes other than `Logged`."""
    view, seen = RunView(), []
    for event in events:
        event.sequence = event.sequence and view.sequence + 1
        seen += [change for change in view.apply(event) if not isinstance(change, changes.Logged)]
        assert view.apply(event) == []
    return view, seen


def names(seen):
    return [type(change).__name__ for change in seen]


def texts(seen):
    return [(each.text, each.is_answer) for each in seen if isinstance(each, changes.TextAppended)]


@given(st.text(max_size=30), st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30))))
def test_repeated_and_missed_pieces_still_add_up_to_the_text(text, spans):
    view, seen = reduced(
        [*(delta(text[start:end], start) for start, end in spans), stored(model_finished={"text": text})]
    )
    assert "".join(piece for piece, _ in texts(seen)) == view.answer == text


def test_a_discard_restarts_its_own_step_only():
    discard = stored("a", text_discarded={})
    view, seen = reduced([delta("kept", 0, "b"), delta("old", 0, "a"), discard])
    assert (seen[-1], view.answer) == (changes.TextRestarted("a", "root", True, "attempt"), "")
    seen = view.apply(delta("new", 0, "a")) + view.apply(delta("kept on", 0, "b"))
    assert texts(seen) == [("new", True), (" on", True)]


def test_a_reply_that_differs_from_its_live_text_replaces_it():
    view, seen = reduced([delta("Hmm</think>Yes", 0), stored(model_finished={"text": "Yes"})])
    events = [changes.as_event(change, "run") for change in seen[:3]]
    assert [event.WhichOneof("kind") for event in events] == ["text_delta", "text_discarded", "text_delta"]
    assert events[2].text_delta.text == view.answer == "Yes"


def test_an_aside_is_not_turned_into_text():
    assert names(reduced([stored(model_finished={"text": "a plan", "aside": True})])[1]) == ["StepFinished"]


def test_a_log_gives_what_the_live_stream_did_but_for_void_text():
    asked = {"text": "Let me see.", "tool_calls": [{"id": "c", "tool": "refund", "arguments_json": '{"n":1}'}]}
    live = [
        stored(model_started={}),
        delta("Void", 0),
        stored(text_discarded={}),
        stored(model_started={}),
        delta("Let me see.", 0),
        stored(model_finished=asked),
        stored("1/tool/0", tool_finished={"tool": "refund", "tool_call_id": "c", "is_error": True}),
        stored("2", model_started={}),
        delta("No.", 0, "2"),
        stored("2", model_finished={"text": "No."}),
        succeeded("No."),
    ]
    (view, watched), (_, replayed) = reduced(live), reduced([event for event in live if event.sequence])
    assert names(watched[1:3]) == ["TextAppended", "TextRestarted"]
    assert watched[:1] + watched[3:] == replayed
    assert changes.CallStarted("1/tool/0", "root", "refund", '{"n":1}', sent=False) in replayed
    assert (view.answer, view.open) == ("No.", {})


def test_the_answer_ends_as_the_output_whoever_said_it():
    member = [
        stored("w", "writer", member_started={}),
        stored("w/1", "writer", model_finished={"text": "Poem"}),
        stored("w", "writer", member_finished={"output": "Poem"}),
    ]
    view, seen = reduced([*member, succeeded("Poem")])
    assert (texts(seen), view.answer) == ([("Poem", False), ("Poem", True)], "Poem")
    view, seen = reduced([stored(model_finished={"text": "```json\n1\n```"}), succeeded("1")])
    assert (names(seen[-3:]), view.answer) == (["TextRestarted", "TextAppended", "Finished"], "1")


def test_every_start_has_one_finish_even_if_the_run_is_cut_short():
    attempts = [stored("w/1/tool/0", "writer", tool_started={"tool": "search", "attempt": n}) for n in (1, 2)]
    cancelled = stored("", run_finished={"run": {"state": "RUN_STATE_CANCELLED"}})
    _, seen = reduced([stored("w", "writer", member_started={}), *attempts, cancelled])
    assert names(seen) == ["MemberStarted", "CallStarted", "CallFinished", "MemberFinished", "Finished"]


def test_a_run_rests_only_for_a_wait_that_needs_somebody():
    timer = stored(wait_opened={}, wait={"id": "t", "kind": "WAIT_KIND_TIMER"})
    assert names(reduced([timer, stored(run_waiting={})])[1]) == ["WaitOpened"]
    # As release 0.1.0 stored them, with no `wait`.
    asked = stored(approval_requested={"approval": {"id": "a"}})
    decided = stored(approval_decided={"approval": {"id": "a", "decision": "DECISION_SKIP"}})
    view, seen = reduced([timer, asked, stored(run_waiting={}), decided])
    assert names(seen) == ["WaitOpened", "WaitOpened", "AtRest", "WaitClosed"]
    assert ([wait.id for wait in seen[2].waits], list(view.waits)) == (["t", "a"], ["t"])

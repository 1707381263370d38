from hypothesis import given
from hypothesis import strategies as st

from runyard.client.text import TextTracker
from runyard.v1.run_pb2 import ModelFinished, RunEvent, TextDelta, TextDiscarded


def delivered(events):
    tracker = TextTracker()
    return [admitted for event in events for admitted in tracker.admit(event)]


def delta(text, offset, step="0"):
    return RunEvent(step=step, text_delta=TextDelta(text=text, offset=offset))


@given(st.text(max_size=30), st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30))))
def test_repeated_and_missed_pieces_still_add_up_to_the_text(text, spans):
    pieces = [delta(text[start:end], start) for start, end in spans]
    events = delivered([*pieces, RunEvent(step="0", model_finished=ModelFinished(text=text))])
    assert "".join(event.text_delta.text for event in events) == text


def test_a_discard_restarts_its_own_step_only():
    discard = RunEvent(step="a", text_discarded=TextDiscarded())
    events = [delta("old", 0, "a"), delta("kept", 0, "b"), discard, delta("new", 0, "a"), delta("kept on", 0, "b")]
    assert [event.text_delta.text for event in delivered(events)] == ["old", "kept", "", "new", " on"]


def test_an_aside_is_not_turned_into_text():
    aside = RunEvent(model_finished=ModelFinished(text="a plan", aside=True))
    assert delivered([aside]) == [aside]

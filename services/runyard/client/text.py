"""Keeps streamed text whole across reconnections."""

from runyard.v1.run_pb2 import RunEvent, TextDelta


class TextTracker:
    """After it, a step's deltas since its last `text_discarded` always add up to its `model_finished` text."""

    def __init__(self) -> None:
        self._delivered: dict[str, int] = {}

    def admit(self, event: RunEvent) -> list[RunEvent]:
        """What to deliver in this event's place."""
        delivered = self._delivered.get(event.step, 0)
        match event.WhichOneof("kind"):
            case "text_delta":
                # After a gap nothing is delivered until the step ends and its whole text is known.
                repeated = delivered - event.text_delta.offset
                fresh = event.text_delta.text[repeated:] if repeated >= 0 else ""
                self._delivered[event.step] = delivered + len(fresh)
                return _delta(event, fresh, delivered)
            case "text_discarded":
                self._delivered.pop(event.step, None)
            case "model_finished" if not event.model_finished.aside:
                self._delivered.pop(event.step, None)
                return [*_delta(event, event.model_finished.text[delivered:], delivered), event]
        return [event]


def _delta(like: RunEvent, text: str, offset: int) -> list[RunEvent]:
    if not text:
        return []
    delta = TextDelta(text=text, offset=offset)
    return [RunEvent(run_id=like.run_id, step=like.step, agent=like.agent, time=like.time, text_delta=delta)]

"""Steps that only leave something behind: a note for watchers, a memory, or a value for a resume."""

from collections.abc import Awaitable, Callable

from runyard.ext import RunFailed
from runyard.ext.citations import place_of, with_sources_named
from runyard.ext.text import clean
from runyard.kit.errors import RunyardError
from runyard.kit.ids import derived_id
from runyard.orchestrator.steps.base import OneEntryStep
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.memory_pb2 import SaveMemoryRequest
from runyard.v1.message_pb2 import Message, Part
from runyard.v1.run_pb2 import Artifact, Plan, Progress, RunEvent

MAX_MEMORY_LENGTH = 16_000


class NoteStep(OneEntryStep):
    def apply(self, entry: LogEntry) -> None:
        super().apply(entry)
        if entry.event.HasField("artifact"):
            self.means.totals.artifacts[entry.event.artifact.name] = None

    def emit(self, note: Plan | Progress | Artifact) -> None:
        match note:
            case Plan():
                self.record(RunEvent(plan=note))
            case Progress():
                self.record(RunEvent(progress=note))
            case Artifact():
                self.record(RunEvent(artifact=note))

    async def value(self, work: Callable[[], Awaitable[str]]) -> str:
        if not self.finished:
            value = Message(parts=[Part(text=clean(await work()))])
            self.record(LogEntry(event=RunEvent(progress=Progress(text="Recorded a value.")), messages=[value]))
        assert self.entry
        return self.entry.messages[0].parts[0].text

    async def remember(self, text: str) -> None:
        means = self.means
        if self.finished or means.options.hold_writes or means.caller.apart or not text:
            return
        text = with_sources_named(clean(text), list(map(place_of, means.totals.citations.hits)))
        request = SaveMemoryRequest(text=text[:MAX_MEMORY_LENGTH], redact_pii=means.options.redact_pii)
        request.request_id = derived_id("step", means.run.row.id, self.place.key)
        try:
            await means.call(means.peers.memory.SaveMemory, request)
        except RunyardError as error:
            raise RunFailed(error.reason, error.message) from error
        self.emit(Progress(text="Saved to memory."))

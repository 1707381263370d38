"""Follows a run through broken streams and stopping replicas, for the client and the gateway alike."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from google.protobuf.message import Message

from runyard.client.changes import AtRest, Change, Finished
from runyard.client.patience import Patience
from runyard.client.view import ENDED, RunView
from runyard.v1.orchestrator_pb2 import GetRunRequest, WaitRunRequest, WatchRunRequest
from runyard.v1.run_pb2 import JOINING_RETRY, RUN_STATE_WAITING, CreateRunRequest, Run, RunEvent

# How soon a run's own cancellation is noticed while it is queued behind another.
QUEUE_CHECK_SECONDS = 5


class Link(ABC):
    """One caller's way to the orchestrator. Subclasses make single attempts, by the name of the RPC."""

    # How long to try before the server has been reached, and after.
    retry_seconds: float
    reconnect_seconds: float

    @abstractmethod
    async def _call(self, method: str, request: Message, seconds: float | None) -> Run:
        """Raises TimeoutError after `seconds`."""

    @abstractmethod
    def _stream(self, method: str, request: Message) -> AsyncGenerator[RunEvent, None]:
        """An empty event only says that the stream is alive."""

    @abstractmethod
    async def _recover(self, error: Exception, patience: Patience) -> None:
        """Pauses before the next attempt, or raises the error if there is to be none."""

    async def _insist(self, method: str, request: Message, patience: Patience, seconds: float | None = None) -> Run:
        while True:
            try:
                return await self._call(method, request, seconds)
            except Exception as error:
                await self._recover(error, patience)

    async def create(self, request: CreateRunRequest) -> Run:
        """The request must have a `request_id` or `joining`, since it may be sent again."""
        patience = Patience(self.retry_seconds)
        if request.joining:
            try:
                return await self._call("CreateRun", request, None)
            except Exception as error:
                await self._recover(error, patience)
            request.joining = JOINING_RETRY
        return await self._insist("CreateRun", request, patience)

    async def get(self, run_id: str) -> Run:
        return await self._insist("GetRun", GetRunRequest(id=run_id), Patience(self.retry_seconds))

    async def refresh(self, run_id: str) -> Run:
        """`get` for a run that is being followed, so it outlasts what a stream would."""
        return await self._insist("GetRun", GetRunRequest(id=run_id), Patience(self.reconnect_seconds))

    async def wait(self, run: Run, seconds: float | None = None) -> Run:
        """The run once it has ended, waits for somebody, or is queued behind one that does."""
        if run.state in ENDED:
            return run
        return await self._insist("WaitRun", WaitRunRequest(id=run.id), Patience(self.reconnect_seconds), seconds)

    async def head_of_queue(self, run: Run) -> Run:
        """The run of its conversation whose turn it is, which may be this one."""
        while run.waiting_behind:
            run = await self.refresh(run.waiting_behind)
        return run

    async def events(self, start: CreateRunRequest | WatchRunRequest) -> AsyncGenerator[RunEvent, None]:
        """Each stored event once. Live text comes again after a break, so pass them through a `RunView`."""
        cursor = WatchRunRequest()
        if isinstance(start, WatchRunRequest):
            cursor.CopyFrom(start)
        patience = Patience(self.reconnect_seconds if cursor.after_sequence else self.retry_seconds)
        while True:
            # Until the run's id is known, its request id makes it safe to ask for the run again.
            creating = isinstance(start, CreateRunRequest) and not cursor.id
            stream = self._stream("StreamRun", start) if creating else self._stream("WatchRun", cursor)
            try:
                async with aclosing(stream):
                    async for event in stream:
                        patience.renew(self.reconnect_seconds)
                        if event.sequence:
                            cursor.id, cursor.after_sequence = event.run_id, event.sequence
                        yield event
                        if event.sequence and event.HasField("run_finished"):
                            break
                return
            except Exception as error:
                await self._recover(error, patience)

    async def follow(self, view: RunView, after_sequence: int = 0) -> AsyncGenerator[Change, None]:
        """The changes of `view.run`, up to `Finished`. `AtRest` comes only while it is true.

        Events up to `after_sequence` fill the view and yield nothing but those two.
        """
        if held_up := await self._take_turn(view):
            yield held_up
        async with aclosing(self.events(WatchRunRequest(id=view.run.id, after_sequence=view.sequence))) as events:
            async for event in events:
                for change in view.apply(event):
                    if isinstance(change, AtRest):
                        if await self._still_rests(view):
                            yield AtRest(view.run.waits)
                    elif view.sequence + (not event.sequence) > after_sequence or isinstance(change, Finished):
                        yield change

    async def _still_rests(self, view: RunView) -> bool:
        """The log may be an old part, and it learns of an answer only once the run resumes."""
        run = view.run = await self.refresh(view.run.id)
        return run.state == RUN_STATE_WAITING and {wait.id for wait in run.waits} == view.waits.keys()

    async def _take_turn(self, view: RunView) -> AtRest | None:
        """A run has no events until its turn, which a person may be holding up for days."""
        while view.run.waiting_behind:
            with suppress(TimeoutError):
                ahead = await self.head_of_queue(await self.wait(Run(id=view.run.waiting_behind), QUEUE_CHECK_SECONDS))
                if ahead.state == RUN_STATE_WAITING:
                    return AtRest(ahead.waits, behind=ahead.id)
            view.run = await self.refresh(view.run.id)
        return None

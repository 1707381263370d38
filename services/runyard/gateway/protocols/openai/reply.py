"""The stretch of a run that one response tells of."""

import re
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator
from contextlib import aclosing
from typing import Any

from google.protobuf.json_format import MessageToDict

from runyard.client import RunView, changes
from runyard.client.view import ENDED, for_somebody
from runyard.gateway.link import HttpLink
from runyard.gateway.outcomes import failure_of_run, shape_of_wait
from runyard.gateway.protocols import notices, progress
from runyard.kit.errors import RunyardError
from runyard.kit.messages import add_usage
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_CALLER_TOOL, WAIT_KIND_QUESTION, Hit, Usage


class RunFailure(RunyardError):
    """A run ended without an answer. Asking again would start another."""

    def __init__(self, reason: str, message: str, status: int = 422) -> None:
        super().__init__(reason, message)
        self.status = status


def digits(id: str) -> str:
    return id.rpartition("_")[2]


def _for_caller(waits: Iterable[pb.Wait]) -> bool:
    return any(wait.kind in (WAIT_KIND_CALLER_TOOL, WAIT_KIND_QUESTION) for wait in waits)


class Reply:
    """It begins once a wait that the client has `seen` closes, and ends with the run or at its next rest.

    In the `background` it lasts through rests that the client can do nothing about.
    """

    def __init__(self, link: HttpLink, base_url: str, run: pb.Run, seen: Collection[str] = ()) -> None:
        self._link, self._base_url, self._view = link, base_url, RunView(run)
        self.seen = [digits(wait_id) for wait_id in seen]
        self.background = self.must_call = self.is_over = False
        # Why the user's answer to a question was not taken.
        self.remark = ""
        # The request brought a message, and only rejoined a run that an earlier one had started.
        self.unheard = False
        self.usage = Usage()
        self.waits: list[pb.Wait] = []

    @property
    def run(self) -> pb.Run:
        return self._view.run

    def live(self) -> AsyncGenerator[changes.Change, None]:
        return self._within(self._link.follow(self._view), as_logged=self.background)

    async def ends_unaided(self) -> bool:
        """Waits for the end or a rest without following the run, which is far cheaper. After a rest, read `live`."""
        if self.seen or (run := await self._link.wait(self.run)).state not in ENDED:
            return False
        self._view.run, self.usage, self.is_over = run, run.usage, True
        return True

    def so_far(self) -> AsyncGenerator[changes.Change, None]:
        return self._within(self._stored(), as_logged=True)

    async def _stored(self) -> AsyncGenerator[changes.Change, None]:
        export = await self._link.log(self.run.id)
        self._view.run = export.run
        for change in (change for event in export.events for change in self._view.apply(event)):
            if not isinstance(change, changes.AtRest):
                yield change
        head = await self._link.head_of_queue(export.run)
        if head.state == pb.RUN_STATE_WAITING and for_somebody(head.waits):
            yield changes.AtRest(head.waits)

    async def _within(
        self, source: AsyncGenerator[changes.Change, None], as_logged: bool
    ) -> AsyncGenerator[changes.Change, None]:
        """`as_logged` stops at a rest that has since passed too, so that a response reads the same each time."""
        begun, opened = not self.seen, list[pb.Wait]()
        async with aclosing(source):
            async for change in source:
                match change:
                    case changes.Finished():
                        self.waits, self.is_over = [], True
                    case changes.AtRest(waits=waits):
                        self.waits = for_somebody(waits)
                        self.is_over = not self.background or _for_caller(waits)
                    case changes.WaitClosed(wait=wait):
                        self.waits, begun = [], begun or digits(wait.id) in self.seen
                    case _ if not begun:
                        pass
                    case changes.WaitOpened(wait=wait):
                        opened.append(wait)
                    case changes.Logged(event=event) if as_logged and event.HasField("run_waiting"):
                        fresh = for_somebody(wait for wait in opened if wait.id in self._view.waits)
                        self.is_over, opened = _for_caller(fresh), []
                        self.waits = for_somebody(self._view.waits.values())
                        if fresh and self.background and not self.is_over:
                            yield changes.AtRest(fresh)
                    case _:
                        if isinstance(change, changes.Logged):
                            add_usage(self.usage, change.event.model_finished.usage)
                        yield change
                if self.is_over:
                    return

    @property
    def succeeded(self) -> bool:
        return not self.waits and self.run.state == pb.RUN_STATE_SUCCEEDED

    @property
    def calls(self) -> list[pb.Wait]:
        return [wait for wait in self.waits if wait.kind == WAIT_KIND_CALLER_TOOL and wait.run_id == self.run.id]

    @property
    def question(self) -> pb.Wait | None:
        """A message answers one question, so only one is asked at a time, and none beside a call."""
        return None if self.calls else next((wait for wait in self.waits if wait.kind == WAIT_KIND_QUESTION), None)

    @property
    def notice(self) -> str:
        if self.calls or not self.waits:
            return ""
        return self.remark + notices.waiting(self._base_url, [self.question] if self.question else self.waits)

    @property
    def failure(self) -> RunFailure | None:
        run = self.run
        if not self.waits and run.state in (pb.RUN_STATE_FAILED, pb.RUN_STATE_CANCELLED):
            status, failure = failure_of_run(run)
            # Many clients retry 409, 429 and 5xx whatever the headers say, and this run may have changed something.
            status = 422 if status == 409 or any(each.tool_calls for each in run.activity) else status
            return RunFailure(failure.reason, " ".join([*progress.caveats(run), f"({self._console})"]), status)
        if self.must_call and self.succeeded:
            return RunFailure("TOOL_CHOICE_NOT_MET", f"tool_choice: the agent called no function ({self._console})")
        return None

    @property
    def _console(self) -> str:
        return notices.run_link(self._base_url, self.run.id)

    def citations(self, text: str) -> Iterator[dict[str, Any]]:
        """Each `[n]` in the text. A document that has no address of its own is shown on the run's page."""
        for match in re.finditer(r"\[([1-9][0-9]{0,3})\]", text):
            if int(match[1]) <= len(self.run.citations):
                hit: Hit = self.run.citations[int(match[1]) - 1]
                url = hit.document if hit.document.startswith(("http://", "https://")) else self._console
                yield {"url": url, "title": hit.document, "start_index": match.start(), "end_index": match.end()}

    def about(self) -> dict[str, Any]:
        """For programs that know that they talk to Runyard."""
        return {
            "run_id": self.run.id,
            "conversation_id": self.run.conversation_id,
            "unheard": self.unheard,
            "unknown_outcomes": self.run.unknown_outcomes,
            "delay": MessageToDict(self._view.delay) if self._view.delay else None,
            "waits": [shape_of_wait(wait).model_dump(exclude_none=True) for wait in self.waits],
            "citations": [MessageToDict(hit) for hit in self.run.citations] if self.succeeded else [],
        }

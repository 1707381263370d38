"""A sleep, which ends at its deadline."""

import time
from datetime import UTC, datetime
from typing import Any

from runyard.kit.errors import FailedPrecondition
from runyard.kit.identity import Caller
from runyard.kit.rpc.peers import Peers
from runyard.kit.settings.core import Limits
from runyard.orchestrator.steps.waits.kind import Kind, waiting_tool
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_TIMER
from runyard.v1.orchestrator_pb2 import AnswerWaitRequest


def _in_words(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


class Timers(Kind):
    kind, needs_somebody = WAIT_KIND_TIMER, False
    tool = waiting_tool(
        WAIT_KIND_TIMER,
        "sleep",
        "Waits for a time, from seconds to months, and then lets you go on. Give `seconds` or `until`.",
        seconds={"type": "number", "minimum": 0},
        until={"type": "string", "description": "An ISO 8601 time with its offset, such as 2030-01-31T09:00:00Z."},
    )

    def fill(self, wait: pb.Wait, arguments: Any, limits: Limits) -> None:
        if ("seconds" in arguments) == ("until" in arguments):
            raise ValueError("give either seconds or until")
        if (seconds := arguments.get("seconds")) is None:
            if (until := datetime.fromisoformat(arguments["until"])).tzinfo is None:
                raise ValueError("until needs its offset from UTC, such as Z or +02:00")
            seconds = until.timestamp() - time.time()
        wait.prompt = f"Sleeping until {_in_words(self.with_deadline(wait, limits, seconds).expire_time.ToDatetime())}."

    async def accept(
        self, wait: pb.Wait, request: AnswerWaitRequest, caller: Caller, limits: Limits, peers: Peers
    ) -> pb.Wait:
        raise FailedPrecondition("TAKES_NO_ANSWER", "a timer ends by itself; a message to the run ends it sooner")

    def outcome(self, wait: pb.Wait) -> pb.ToolFinished:
        if wait.end not in (pb.WAIT_END_EXPIRED, pb.WAIT_END_UNSPECIFIED):
            return pb.ToolFinished(result=f"The sleep was cut short. {wait.note}", is_error=True)
        woke = wait.end_time if wait.end else wait.expire_time
        return pb.ToolFinished(result=f"The sleep is over. It is now {_in_words(woke.ToDatetime(UTC))}.")


KIND = Timers()

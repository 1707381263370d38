"""What led to an approval: as much of a run as its reviewer needs, who may not read the rest."""

from collections import deque

from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine.log import read_log, read_spec
from runyard.orchestrator.steps.texts import shortened
from runyard.v1.orchestrator_pb2 import ApprovalBackground, EarlierCall

MOST_CALLS = 50
INPUT_BYTES, CALL_BYTES = 16_000, 4000


async def background_of(database: Database, run: Record, approval_id: str) -> ApprovalBackground:
    inputs = [(await read_spec(database, run)).request.input]
    calls: deque[EarlierCall] = deque(maxlen=MOST_CALLS)
    sent: dict[str, str] = {}
    ended = 0
    async for entry in read_log(database, run):
        event, done = entry.event, entry.event.tool_finished
        if event.approval_requested.approval.id == approval_id:
            break
        if event.HasField("run_steered"):
            inputs.append(event.run_steered.input)
        elif event.HasField("tool_started"):
            sent[event.step] = event.tool_started.arguments_json
        elif event.HasField("tool_finished"):
            ended += 1
            calls.append(
                EarlierCall(
                    tool=done.tool,
                    arguments_json=shortened(sent.pop(event.step, entry.call.arguments_json), CALL_BYTES),
                    result=shortened(done.result, CALL_BYTES),
                    is_error=done.is_error,
                    outcome_unknown=done.outcome_unknown,
                )
            )
    said = [shortened(text, INPUT_BYTES) for text in inputs]
    return ApprovalBackground(inputs=said, calls=calls, calls_left_out=ended - len(calls))

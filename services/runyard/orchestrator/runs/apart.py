"""Replays and tests. Such a run is "apart": it belongs to whoever started it, and joins no conversation or memory.

Each has a "precedent": a `RunSpec` that holds what it takes from an earlier run, such as the request and a recording.
"""

import time

from runyard.kit import attachments
from runyard.kit.identity import Caller
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine.log import read_log, read_spec
from runyard.orchestrator.steps.replay import recording_of, writes_of
from runyard.v1.log_pb2 import Apart, RunSpec
from runyard.v1.message_pb2 import Attachment
from runyard.v1.run_pb2 import Run, RunPurpose

_OF_ONE_RUN = ("conversation_id", "request_id", "joining", "labels", "credentials")


async def precedent_of(
    database: Database, row: Record, purpose: RunPurpose.ValueType, *, with_tools: bool = True
) -> RunSpec:
    """A whole copy, which may outlive the run. Whoever stores it must remove it when `apart.user` is erased."""
    first, entries = await read_spec(database, row), [entry async for entry in read_log(database, row)]
    for field, _ in first.request.ListFields():
        if field.name in _OF_ONE_RUN:
            first.request.ClearField(field.name)  # type: ignore[arg-type]
    apart = Apart(purpose=purpose, run_id=row.id, writes=[*first.apart.writes, *writes_of(entries)])
    apart.user, apart.role = first.apart.user or row.user_id, first.apart.role or first.role
    began = entries[0].event.time if entries else Run.FromString(row.brief).create_time
    precedent = RunSpec(
        request=first.request,
        agents=first.agents,
        recording=recording_of(first, entries, with_tools),
        replayed_time=first.replayed_time if first.HasField("replayed_time") else began,
        apart=apart,
    )
    await attachments.load(database, (row.tenant, row.user_id), attachments_of(precedent))
    return precedent


def attachments_of(spec: RunSpec) -> list[Attachment]:
    recorded = (message for entry in spec.recording for message in entry.messages)
    return [*spec.request.attachments, *attachments.attached_to([*spec.request.history, *recorded])]


def follow(spec: RunSpec, precedent: RunSpec, caller: Caller) -> None:
    """Makes a newly pinned run a replay or a test of its precedent."""
    spec.recording.extend(precedent.recording)
    spec.apart.CopyFrom(precedent.apart)
    spec.replayed_time.FromNanoseconds(precedent.replayed_time.ToNanoseconds() or time.time_ns())
    spec.apart.user = spec.apart.user or caller.user
    # An admin may have started a member's run, and the member's replay must not inherit that role.
    if not spec.apart.role or (spec.apart.user == caller.user and not caller.is_admin):
        spec.apart.role = caller.role

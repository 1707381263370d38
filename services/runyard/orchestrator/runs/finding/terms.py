"""The terms under which a run is filed.

A term pairs a group that the run is in, such as its agent or one of its labels, with an outcome, such as its state or
its rating. So the failures of an agent that seldom fails are found without passing over its successes, or over other
agents' failures.
"""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import product
from typing import TypeAlias

from sqlalchemy import Connection, bindparam, delete

from runyard.kit.sql import Record, upsert
from runyard.orchestrator.runs.finding.tables import run_terms
from runyard.v1 import run_pb2 as pb
from runyard.v1.orchestrator_pb2 import ListRunsRequest

Fact: TypeAlias = tuple[str | int, ...]
ENDED = (pb.RUN_STATE_SUCCEEDED, pb.RUN_STATE_FAILED, pb.RUN_STATE_CANCELLED)
HOUR = 3600
_ANY: Fact = ()

_ADD = upsert(run_terms).on_conflict_do_nothing()
_DROP = delete(run_terms).where(run_terms.c.term == bindparam("term"), run_terms.c.run_id == bindparam("run_id"))


def _term(tenant: str, group: Fact, outcome: Fact) -> int:
    digest = hashlib.blake2b(ascii((tenant, group, outcome)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _paired(tenant: str, groups: Iterable[Fact], outcomes: Iterable[Fact]) -> set[int]:
    """Leaves out the lists that `runs` has an index for: a tenant's, a user's, and a tenant's in one state."""
    return {
        _term(tenant, group, outcome)
        for group, outcome in product(groups, outcomes)
        if (outcome or (group and group[0] != "user")) and (group or outcome[0] != "state")
    }


def _groups(user: str, trigger: str, labels: Mapping[str, str], purpose: int) -> list[Fact]:
    apart = purpose if purpose != pb.RUN_PURPOSE_ORDINARY else 0
    named: list[Fact] = [("user", user), ("trigger", trigger), ("purpose", apart)]
    return [*(fact for fact in named if fact[1]), *(("label", *label) for label in labels.items())]


def _outcomes(state: int, reason: str, rating: int) -> list[Fact]:
    # A run is filed as it begins and as it ends, so the states between those share a term.
    facts: list[Fact] = [("state", state if state in ENDED else "unfinished")] if state else []
    return facts + [fact for fact in (("reason", reason), ("rating", rating)) if fact[1]]


def under_way_at(tenant: str, hour: int) -> int:
    """Ids sort by when runs began. This finds those that began before a period and may have ended in it."""
    return _term(tenant, ("under way", hour), _ANY)


def terms_of(row: Record, run: pb.Run, *, ended: bool) -> set[int]:
    groups = [_ANY, ("agent", run.agent), ("version", run.agent, run.agent_version)]
    groups += _groups(row.user_id, run.trigger, run.labels, run.purpose)
    if not ended:
        return _paired(row.tenant, groups, [_ANY, *_outcomes(pb.RUN_STATE_RUNNING, "", 0)])
    # The id is made a moment before `create_time` is read.
    hours = range((run.create_time.seconds - 1) // HOUR + 1, int(row.ended_at // HOUR) + 1)
    terms = _paired(row.tenant, groups, [_ANY, *_outcomes(row.state, run.error.reason, run.rating)])
    return terms | {under_way_at(row.tenant, hour) for hour in hours}


def terms_wanted(tenant: str, user: str, request: ListRunsRequest) -> set[int]:
    """A run that passes the request's filters has all of these."""
    groups = _groups(user, request.trigger, request.labels, request.purpose)
    if request.HasField("agent_version"):
        groups.append(("version", request.agent, request.agent_version))
    elif request.agent:
        groups.append(("agent", request.agent))
    return _paired(tenant, groups or [_ANY], _outcomes(request.state, request.reason, request.rating) or [_ANY])


def refile(connection: Connection, changes: Iterable[tuple[str, set[int], set[int]]]) -> None:
    """Each change is a run's id, the terms that it had, and those that it has now."""
    dropped, added = [], []
    for run_id, had, has in changes:
        dropped += [{"term": term, "run_id": run_id} for term in had - has]
        added += [{"term": term, "run_id": run_id} for term in has - had]
    for statement, rows in ((_DROP, dropped), (_ADD, added)):
        if rows:
            connection.execute(statement, rows)

"""The collections that agents name: whether their users can search them, and which agent of a team does."""

from collections.abc import Mapping
from typing import NamedTuple

from runyard.kit.errors import FailedPrecondition, Unavailable
from runyard.kit.identity import Caller
from runyard.kit.rpc.peers import Peers
from runyard.orchestrator.agents.team import references
from runyard.orchestrator.strategies import RELAYS
from runyard.v1.agent_pb2 import Agent
from runyard.v1.agents_pb2 import Problem
from runyard.v1.retrieval_pb2 import CheckCollectionsRequest, CheckCollectionsResponse


class Findings(NamedTuple):
    problems: list[tuple[str, str]]
    warnings: list[Problem]


async def check_collections(peers: Peers, caller: Caller, agent: Agent, path: str = "") -> Findings:
    """One that nobody has stops publishing. A private one does not, since its owner may be the only user."""
    names, findings = set(agent.context.collections) - {"*"}, Findings([], [])
    if not names:
        return findings
    try:
        found = await peers.call(caller, peers.retrieval.CheckCollections, CheckCollectionsRequest(names=names))
    # A roll-back must not wait for the retrieval service.
    except (Unavailable, FailedPrecondition) as error:
        found = CheckCollectionsResponse(
            unshared={name: f"{name!r} was not checked: {error.message}" for name in names}
        )
    for index, name in enumerate(agent.context.collections):
        field = f"{path}context.collections[{index}]"
        if name in found.missing:
            findings.problems.append((field, found.missing[name]))
        elif name in found.unshared:
            findings.warnings.append(Problem(field=field, message=found.unshared[name]))
    return findings


def hand_down_context(team: Mapping[str, Agent]) -> None:
    """Members search their team's collections beside their own, and take its `query` and `use_memory` as defaults."""
    pending = list(team.values())
    while pending:
        if (agent := pending.pop()).strategy not in RELAYS:
            continue
        for _, reference in references(agent):
            given, own = agent.context, team[reference].context
            before = own.SerializeToString()
            if given.query and not (own.query or own.collections):
                own.query = given.query
            if given.use_memory and not own.HasField("use_memory"):
                own.use_memory = True
            own.collections[:] = dict.fromkeys([*own.collections, *given.collections])
            if own.SerializeToString() != before:
                pending.append(team[reference])

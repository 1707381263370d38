"""What a run's log adds up to."""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

from runyard.kit.messages import add_usage, seconds_of
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.memory_pb2 import AgentActivity
from runyard.v1.message_pb2 import Hit
from runyard.v1.router_pb2 import STOP_REASON_LENGTH
from runyard.v1.run_pb2 import Run

BRIEF_LENGTH = 500
CitationKey = tuple[str, str, int, int, str]


def citation_key(hit: Hit) -> CitationKey:
    """A passage with no span is known by its text, and a web page by its address alone."""
    is_page = not hit.collection and "://" in hit.document
    return hit.collection, hit.document, hit.page, hit.start, "" if hit.end or is_page else hit.text


def citations_of(entries: Iterable[LogEntry], more: Iterable[Hit] = ()) -> dict[CitationKey, Hit]:
    """Each passage once, in the order of its number."""
    recorded = (chain(entry.event.context_assembled.sources, entry.event.tool_finished.sources) for entry in entries)
    return {citation_key(hit): hit for hit in chain(*recorded, more)}


def active_seconds(entries: Sequence[LogEntry]) -> float:
    """The time between events, less the gaps in which the run had no owner."""
    return sum(
        max(0.0, seconds_of(entry.event.time) - seconds_of(before.event.time))
        for before, entry in pairwise(entries)
        if not entry.event.HasField("run_resumed")
    )


def summarise(accepted: Run, entries: Sequence[LogEntry]) -> Run:
    """The run as it was accepted, with its totals brought up to date."""
    run = Run(**{field: getattr(accepted, field) for field in _FIXED_FIELDS})
    activity = {run.agent: AgentActivity(agent=run.agent, invocations=1)}
    for entry in entries:
        event = entry.event
        agent = activity.get(event.agent or run.agent) or activity.setdefault(
            event.agent, AgentActivity(agent=event.agent)
        )
        match event.WhichOneof("kind"):
            case "model_finished":
                agent.steps += 1
                add_usage(agent.usage, event.model_finished.usage)
                run.model = event.model_finished.model
                run.truncated |= (
                    event.model_finished.stop_reason == STOP_REASON_LENGTH and not event.model_finished.aside
                )
            case "model_failed":
                add_usage(agent.usage, event.model_failed.usage)
                run.failovers += bool(event.model_failed.model)
            case "tool_finished":
                agent.tool_calls[event.tool_finished.tool] += 1
                run.unknown_outcomes += event.tool_finished.outcome_unknown
                run.divergences += event.tool_finished.diverged
            case "member_started":
                agent.invocations += 1
            case "artifact" if event.artifact.name not in run.artifacts:
                run.artifacts.append(event.artifact.name)
            case "run_resumed":
                run.takeovers += event.run_resumed.takeover
    for agent in activity.values():
        add_usage(run.usage, agent.usage)
    run.activity.extend(activity.values())
    run.citations.extend(citations_of(entries).values())
    run.active_time.FromMicroseconds(round(active_seconds(entries) * 1e6))
    return run


_FIXED_FIELDS = ("id", "conversation_id", "trace_id", "agent", "agent_version", "user", "create_time", "replay_of")


def brief_columns(run: Run) -> dict[str, bytes | bool]:
    """A run small enough to keep in its row, which every lease renewal rewrites."""
    brief = Run()
    brief.CopyFrom(run)
    brief.input, brief.output = run.input[:BRIEF_LENGTH], run.output[:BRIEF_LENGTH]
    del brief.citations[:]
    return {"brief": brief.SerializeToString(), "abridged": brief != run}

"""A run's progress and its end in words, for protocols that carry them as text."""

from runyard.client import changes
from runyard.gateway.outcomes import failure_of_run
from runyard.v1.run_pb2 import RUN_STATE_CANCELLED, RUN_STATE_FAILED, Delay, Run


def describe(change: changes.Change) -> str:
    """Empty if the change is no news."""
    match change:
        case changes.StepStarted(agent=agent):
            return f"{agent} is thinking"
        case changes.CallStarted(agent=agent, tool=tool, sent=True):
            return f"{agent} is calling {tool}"
        case changes.MemberStarted(agent=agent):
            return f"{agent} has started"
        case changes.Delayed(delay=delay):
            return delayed(delay)
        case changes.Logged(event=event):
            return event.progress.text
    return ""


def delayed(delay: Delay) -> str:
    """On one line."""
    return " ".join(f"Waiting for a provider until {delay.retry_time.ToJsonString()}: {delay.cause.message}".split())


def caveats(run: Run) -> list[str]:
    """What the reader of an ended run must know beside its output."""
    notes = []
    if run.state in (RUN_STATE_FAILED, RUN_STATE_CANCELLED):
        failure = failure_of_run(run)[1]
        notes.append(f"{failure.reason}: {failure.message}")
    if run.truncated:
        notes.append("The answer was cut short at the model's output limit.")
    if run.unknown_outcomes:
        notes.append(f"{run.unknown_outcomes} of the run's calls may or may not have taken effect. Check them first.")
    return notes

"""How long runs went without a working owner."""

import itertools
from dataclasses import dataclass

PROMISED_SECONDS = 10


@dataclass
class Silence:
    """An orchestrator was killed or frozen. The database says which runs it owned."""

    at: float
    runs: set[str]


@dataclass
class Takeover:
    run_id: str
    since: float
    until: float
    # Otherwise its owner lived, and had lost the database or the reply to its claim.
    after_silence: bool


def takeovers_of(events, silences):
    for before, event in itertools.pairwise(events):
        if event.run_resumed.takeover and not event.run_resumed.handed_over:
            last_heard, resumed = (each.time.ToNanoseconds() / 1e9 for each in (before, event))
            causes = [each.at for each in silences if event.run_id in each.runs and last_heard <= each.at <= resumed]
            yield Takeover(event.run_id, min(causes, default=last_heard), resumed, bool(causes))


def spread(seconds):
    seconds = sorted(seconds)
    if not seconds:
        return "none"
    p50, p99 = (seconds[int(len(seconds) * share)] for share in (0.5, 0.99))
    return f"{len(seconds)}, p50 {p50:.1f} s, p99 {p99:.1f} s, slowest {seconds[-1]:.1f} s"


def report(followers, cluster):
    """Prints the times, and gives how many broke the promise, which counts from when the database can be reached."""
    every = [takeover for follower in followers for takeover in takeovers_of(follower.events, cluster.silences)]
    plain, beside_outage, late = [], [], 0
    for takeover in (each for each in every if each.after_silence):
        returns = [end for start, end in cluster.database_outages if start <= takeover.until and takeover.since <= end]
        (beside_outage if returns else plain).append(takeover.until - takeover.since)
        if takeover.until - max([takeover.since, *returns]) > PROMISED_SECONDS:
            print(f"{takeover.run_id} was taken over after {takeover.until - takeover.since:.1f} s")
            late += 1
    print(f"takeovers after a kill or a freeze: {spread(plain)}")
    print(f"the same while PostgreSQL restarted, its time included: {spread(beside_outage)}")
    others = sum(not each.after_silence for each in every)
    print(f"takeovers from a living owner, as after cut connections: {others}")
    return late

"""The promises of docs/guarantees.md, checked as things happen and once more at a schedule's end."""

import re
from collections import Counter, defaultdict
from itertools import pairwise

from sqlalchemy import bindparam, select

from bench.simulation.kernel import EPOCH
from bench.simulation.network import UNHEARD_MODEL_CALL
from bench.simulation.outside import GIFT, REPLY, TOOLS, WAITS, Outside, write_of
from runyard.kit.messages import seconds_of
from runyard.memory.tables import turns
from runyard.orchestrator.engine.tables import runs, waits
from runyard.orchestrator.steps.tables import pending_turns
from runyard.v1 import run_pb2 as pb
from runyard.v1.log_pb2 import LogBatch

TAKEOVER_SECONDS = 10

FINISHES = "an accepted run finishes"
CARRIES_ON = f"runs carry on within {TAKEOVER_SECONDS} s of a fault's end"
NO_FALSE_ALARM = "no run is taken over, and no person is asked, without a cause"
NEVER_REPEATED = "a write is never repeated unasked"
APPROVED = "a write goes out only if it is logged, approved and not cancelled"
REPORTED = "the log tells of every write"
ONE_LOG = "the log has no gap and is never rewritten"
WATCHED = "a watcher sees the log"
STEPS_ONCE = "no recorded step runs again"
USED_ONCE = "an answer or a message is used once"
LIMITS_HOLD = "limits hold"
OWN_TIME = "the time limit counts no wait, queue or database outage"
TURN_ONCE = "a turn is stored once"

RARE_EVENTS = {
    "text_discarded": "text discarded",
    "run_waiting": "run parks",
    "run_delayed": "provider sat out",
    "context_compacted": "compaction",
}
# What must not happen in a schedule that has only such faults.
HARMLESS = {
    "path: takeover": re.compile("outage|of (tool|router|memory)|lease|call|endpoint|model"),
    "path: unknown outcome, put to a person": re.compile("outage|of (orchestrator|router|memory)|lease|call|model"),
}
LIMIT_OF = {"TOOL_CALL_LIMIT": "max_tool_calls", "TOKEN_LIMIT": "max_total_tokens", "TIME_LIMIT": "timeout"}
_RUNS, _OWED = select(runs.c.id, runs.c.ended_at).order_by(runs.c.turn), select(pending_turns.c.run_id)
_CANCELLED_BY = select(runs.c.cancelled_by).where(runs.c.id == bindparam("run"))
_TURNS = select(turns.c.run_id).order_by(turns.c.through)
_OPEN_WAITS = select(waits.c.id).where(waits.c.ending.is_(None))


def of_kind(events, kind):
    return [event for event in events if event.HasField(kind)]


class Judge:
    def __init__(self, kernel, connection):
        self._kernel, self._check, self._connection = kernel, kernel.check, connection
        self.outside, self.followers = Outside(kernel, self), []
        # Every event that was ever committed, as the database's own triggers saw it.
        self._logs, self._replies = defaultdict(list), set()
        # When each of those was made, by the true clock.
        self._times = defaultdict(list)
        # The calls whose start was logged while their run had not been cancelled.
        self._started = set()
        self._shown, self._progress_at = defaultdict(list), 0

    def logged(self, replica, run_id, sequence, batch, unchanged):
        if unchanged:
            self._kernel.count("path: append repeated", who=replica)
            return
        log = self._logs[run_id]
        for entry in LogBatch.FromString(batch).entries if sequence else ():
            event, kind = entry.event, entry.event.WhichOneof("kind")
            self._kernel.note(f"LOG {run_id[-4:]} {event.sequence} {kind} {event.step}", replica)
            ended = log and log[-1].HasField("run_finished")
            self._check(event.sequence == len(log) + 1 and not ended, ONE_LOG, f"after {len(log)}")
            log.append(event)
            self._times[run_id].append(seconds_of(event.time) - EPOCH - replica.clock_error)
            self._check_pace(event)
            self._replies.add(event.model_finished.text)
            if kind == "tool_started" and not self._connection.scalar(_CANCELLED_BY, {"run": run_id}):
                self._started.add((run_id, event.tool_started.call_id))
            if path := _rare_path(event, kind):
                self._kernel.count(f"path: {path}", who=replica)

    def _check_pace(self, event):
        """A run may be waiting for its turn or for room, so the progress of any counts."""
        silence = self._kernel.now - max(self._progress_at, self.outside.cluster.troubled_until)
        self._check(silence <= TAKEOVER_SECONDS, CARRIES_ON, f"nothing was logged for {silence:.1f} s")
        self._progress_at = max(self._progress_at, self._kernel.now, seconds_of(event.run_delayed.retry_time) - EPOCH)

    def write_arrived(self, order, tool, call):
        keys, followers = self.outside.effects[order, tool], [each for each in self.followers if each.order == order]
        reruns = sum(list(each.reruns.values()).count(tool) for each in followers)
        may_repeat = TOOLS[tool].get("effect") == "idempotent" or len(keys) <= 1 + reruns
        self._check(may_repeat and len(set(keys)) == 1, NEVER_REPEATED, f"{tool} went out as {keys}")
        started = (call.run_id, call.call_id) in self._started
        cards = (event.wait.approval for event in self._logs[call.run_id])
        approved = any(card.tool == tool and card.decision == pb.DECISION_APPROVE for card in cards)
        approved = approved and any(tool in each.approved for each in followers)
        self._check(started and (approved or TOOLS[tool]["approval"] == "none"), APPROVED, tool)

    def model_asked(self, number, texts):
        unrecorded = set(REPLY.findall(" ".join(texts))) - self._replies
        self._check(not unrecorded, STEPS_ONCE, f"a model is shown {unrecorded}, which the log lacks")
        messages = Counter(text for text in texts if GIFT.fullmatch(text))
        self._check(max(messages.values(), default=1) == 1, USED_ONCE, f"a model is shown {messages}")
        self._shown[number] += GIFT.findall(" ".join(texts))

    @property
    def turns_are_owed(self):
        return bool(self._connection.execute(_OWED).all())

    def at_the_end(self):
        rows = self._connection.execute(_RUNS).all()
        stored = list(self._connection.scalars(_TURNS))
        self._check(sorted(row.id for row in rows) == sorted(each.run_id for each in self.followers), FINISHES, rows)
        self._check(all(row.ended_at for row in rows) and not self._connection.scalar(_OPEN_WAITS), FINISHES, rows)
        self._check_causes()
        for follower in self.followers:
            log = self._logs[follower.run_id]
            run = log[-1].run_finished.run
            self._check(follower.events == log, WATCHED, follower.run_id)
            self._check_end(follower, run, log)
            self._check_steps(follower, run, log)
            self._check_gifts(follower, run, log)
            self._check_limits(follower, run, log)
            # Late replies would cut an outage into pieces that are each too short to be noticed.
            if not self._kernel.counts["fault: delay"]:
                self._check_time(run, log)
            # Only a run that was cancelled before it did anything may add nothing.
            may_lack = run.state == pb.RUN_STATE_CANCELLED and not any(event.step for event in log)
            self._check(stored.count(run.id) == 1 or (may_lack and run.id not in stored), TURN_ONCE, run.id)
        for (order, tool), keys in self.outside.effects.items():
            logs = [self._logs[each.run_id] for each in self.followers if each.order == order]
            ends = [event.tool_finished for log in logs for event in log if event.tool_finished.tool == tool]
            self._check(not keys or any(not end.is_error for end in ends), REPORTED, tool)

    def _check_causes(self):
        counts = self._kernel.counts
        # A second outage can take away the time to renew, and a long one can leave an ending run's write unknown.
        if counts["fault: outage of the database"] > 1 or counts["path: unknown outcome, left so"]:
            return
        faults = [name for name in counts if name.startswith("fault")]
        for path, harmless in HARMLESS.items():
            self._check(not counts[path] or not all(map(harmless.search, faults)), NO_FALSE_ALARM, path)

    def _check_end(self, follower, run, log):
        reason, limits = run.error.reason, follower.request.options.limits
        if run.state == pb.RUN_STATE_SUCCEEDED:
            tools = {write_of(tool) for step in follower.plan for tool in step.split("+")}
            missing = [tool for tool in tools - {*WAITS, "look"} if not self.outside.effects[follower.order, tool]]
            is_last = run.output == of_kind(log, "model_finished")[-1].model_finished.text
            self._check(is_last and not missing, FINISHES, f"{run.output!r}, without {missing}")
        elif run.state == pb.RUN_STATE_CANCELLED:
            self._check(follower.may_be_cancelled, FINISHES, run.error)
        elif reason in LIMIT_OF:
            self._check(limits.HasField(LIMIT_OF[reason]), FINISHES, run.error)
        elif reason == "STEP_LIMIT":
            self._check(_steps_of(run.agent, log) == log[0].run_started.limits.max_steps, FINISHES, run.error)
        else:
            self._check(reason == "NO_PROGRESS" and run.takeovers >= 5, FINISHES, run.error)

    def _check_steps(self, follower, run, log):
        finished = set()
        for event in log:
            self._check(event.step not in finished, STEPS_ONCE, event.step)
            if event.WhichOneof("kind") in ("model_finished", "tool_finished", "member_finished", "context_assembled"):
                finished.add(event.step)
        calls = {event.step for event in of_kind(log, "tool_started")}
        self._check(calls <= finished, REPORTED, f"{calls - finished} never ended")

    def _check_gifts(self, follower, run, log):
        closed = {event.wait.id: event.wait for event in log if event.wait.end == pb.WAIT_END_ANSWERED}
        answers = {key: GIFT.findall(wait.answer_json + wait.approval.note) for key, wait in closed.items()}
        events = [answers.pop(key)[0] for key, wait in closed.items() if wait.name == "shipped"]
        self._check(answers == follower.answers, USED_ONCE, f"{answers} for {dict(follower.answers)}")
        self._check(len(set(events)) == len(events) and {*events} <= {*follower.sent_events}, USED_ONCE, events)
        messages = [event.run_steered.input for event in of_kind(log, "run_steered")]
        self._check(sorted(messages) == sorted(follower.messages), USED_ONCE, f"{messages} for {follower.messages}")
        heard = [each for event in log for each in event.steering_heard.ids]
        self._check(len(set(heard)) == len(heard), USED_ONCE, heard)
        shown = set(self._shown[follower.number])
        self._check(not shown.intersection(follower.refused), USED_ONCE, f"a model saw one of {follower.refused}")
        if run.state == pb.RUN_STATE_SUCCEEDED:
            due = [event.run_steered.input for event in log if event.run_steered.id in heard]
            due += [gift for wait in closed.values() for gift in GIFT.findall(wait.answer_json)]
            self._check(shown.issuperset(due), USED_ONCE, f"no model saw one of {due}")

    def _check_limits(self, follower, run, log):
        limits, used = log[0].run_started.limits, self.outside.tokens_used[follower.number]
        calls = {event.step for event in log if event.HasField("tool_started") or event.HasField("wait")}
        self._check(_steps_of(run.agent, log) <= limits.max_steps, LIMITS_HOLD, "max_steps")
        self._check(len(calls) <= limits.max_tool_calls, LIMITS_HOLD, "max_tool_calls")
        # A run cannot tell such a call from one that never reached the router, and charges nothing for it.
        if limits.max_total_tokens and not self._kernel.counts[UNHEARD_MODEL_CALL]:
            charged = run.usage.input_tokens + run.usage.output_tokens
            self._check(used <= charged <= limits.max_total_tokens, LIMITS_HOLD, f"{used} used, {charged} charged")

    def _check_time(self, run, log):
        """A run's time is that with an owner and a working database, and that spent on a provider's trouble."""
        cluster, most = self.outside.cluster, 0.01
        for (before, after), (start, end) in zip(pairwise(log), pairwise(self._times[run.id]), strict=True):
            if before.HasField("run_delayed"):
                most += end - start + 2 * cluster.clock_error
            elif not after.HasField("run_resumed"):
                down = (min(end, until) - max(start, since) for since, until in cluster.outages["database"])
                most += end - start - sum(max(0, seconds - cluster.lease / 2) for seconds in down)
        counted = run.active_time.ToMicroseconds() / 1e6
        self._check(counted <= most, OWN_TIME, f"{counted:.3f} s are counted, and at most {most:.3f} s may be")


def _steps_of(agent, log):
    return len({e.step for e in of_kind(log, "model_started") if e.agent == agent and not e.model_started.aside})


def _rare_path(event, kind):
    if event.run_resumed.takeover:
        return "hand-over" if event.run_resumed.handed_over else "takeover"
    if event.approval_requested.approval.kind == pb.APPROVAL_KIND_UNKNOWN_OUTCOME:
        return "unknown outcome, put to a person"
    if event.tool_finished.outcome_unknown:
        return "unknown outcome, left so"
    if event.wait.end:
        return f"wait {pb.WaitEnd.Name(event.wait.end).removeprefix('WAIT_END_').lower().replace('_', ' ')}"
    if kind == "run_finished":
        return f"run ends with {event.run_finished.run.error.reason or 'its answer'}"
    return RARE_EVENTS.get(kind)

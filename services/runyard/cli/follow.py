"""Shows a run as it happens, and asks for its approvals."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from runyard.cli.command import Exit, Session
from runyard.cli.output import cell, write_json
from runyard.cli.terminal import ask, complain, interactive, note, one_line, write
from runyard.client import RunyardError
from runyard.client.calls import DecisionName
from runyard.ext.citations import cited
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import APPROVER_REVIEWER, Hit
from runyard.v1.orchestrator_pb2 import GetRunRequest

TINY_MODEL = "local/ibm-granite/granite-4.0-350m"
TINY_MODEL_NOTICE = """
That was a tiny local model (350M parameters), which makes mistakes. For a better one, do any of these:
  - set OPENAI_API_KEY, ANTHROPIC_API_KEY, GROQ_API_KEY or OPENROUTER_API_KEY
  - name a compatible server, such as Ollama or vLLM, in runyard.yaml:
      providers: {ollama: {api: openai-chat, base_url: "http://localhost:11434/v1"}}
      models: {default: [ollama/qwen3]}
      model_limits: {ollama/qwen3: {context_window: 4096}}   # as the server is set up
  - name any local model, by hub name or folder: models: {default: [local/Qwen/Qwen3-1.7B]}"""
ANSWERS: dict[str, DecisionName] = {
    **dict.fromkeys(("a", "approve", "y", "yes"), "approve"),
    **dict.fromkeys(("s", "skip", "n", "no"), "skip"),
    **dict.fromkeys(("r", "reject"), "reject"),
    **dict.fromkeys(("d", "done"), "already_done"),
}
MARKS = {"is_error": "error", "outcome_unknown": "outcome unknown", "diverged": "diverged", "replayed": "recorded"}
LATER = ("l", "later")
EXITS = {pb.RUN_STATE_SUCCEEDED: Exit.OK, pb.RUN_STATE_FAILED: Exit.FAILED, pb.RUN_STATE_CANCELLED: Exit.FAILED}


def exit_code(run: pb.Run) -> Exit:
    return EXITS.get(run.state, Exit.WAITING)


def source(hit: Hit) -> str:
    return one_line(", ".join(filter(None, [hit.document, f"page {hit.page}" if hit.page else "", hit.heading])), 700)


def describe(event: pb.RunEvent) -> str:
    """One line for an event that a person cares about, or nothing."""
    match getattr(event, event.WhichOneof("kind") or "run_id"):
        case pb.ToolStarted() as call:
            return f"→ {call.tool} {one_line(call.arguments_json, 200)}"
        case pb.ToolFinished() as call:
            state = "".join(f" ({word})" for field, word in MARKS.items() if getattr(call, field))
            return f"← {call.tool}{state}: {one_line(call.result, 200)}"
        case pb.ApprovalDecided(approval=approval):
            return f"{cell(approval, 'decision')}: {approval.tool or one_line(approval.reason)}"
        case pb.ContextAssembled(notices=notices):
            return "\n".join(notices)
        case pb.MemberStarted():
            return f"{event.agent} starts"
        case pb.MemberFinished(error=error) if error.reason:
            return f"{event.agent} failed: {error.message}"
        case pb.Plan(steps=steps):
            return "\n".join(["plan:", *(f"  {step.id}: {one_line(step.description)}" for step in steps)])
        case pb.Progress(text=text, done=done, total=total):
            return one_line(f"{done}/{total}: {text}" if total else text)
        case pb.Artifact(name=name):
            return f"artifact: runyard runs artifact {event.run_id} {name}"
        case pb.RunResumed(takeover=True):
            return "the run was taken over"
    if event.model_failed.model:
        return f"{event.model_failed.model} failed: {event.model_failed.error.message}"
    return ""


def card(approval: pb.Approval) -> str:
    """Everything that a decision rests on, uncut."""
    unknown = approval.kind == pb.APPROVAL_KIND_UNKNOWN_OUTCOME
    if unknown:
        title = f"Nobody knows whether this call to {approval.tool} took effect."
    else:
        title = f"{approval.agent} wants to call {approval.tool}." if approval.tool else f"{approval.agent} asks:"
    facts = {"arguments": approval.arguments_json, "reason": approval.reason, "detail": approval.detail}
    # Flattened, so that a model's text cannot pose as a line of the card.
    lines = [f"  {name}: {' '.join(text.splitlines())}" for name, text in facts.items() if text]
    return "\n".join([title, *lines, f"  approval: {approval.id}"])


class _Text:
    """Streams one step's text at a time, and holds back that of parallel steps."""

    def __init__(self) -> None:
        self._unshown: dict[str, str] = {}
        self._finished: set[str] = set()
        self._mid_line = False
        self._shown = self.last = ""

    def take(self, event: pb.RunEvent) -> None:
        if event.HasField("text_delta"):
            self._unshown[event.step] = self._unshown.get(event.step, "") + event.text_delta.text
        elif event.HasField("model_finished") and event.step in self._unshown:
            self._finished.add(event.step)
        elif event.HasField("text_discarded") and event.step in self._unshown:
            if event.step == next(iter(self._unshown)):
                self.end_line()
                self._shown = ""
                note("(that text is void: its attempt died)", "yellow")
            del self._unshown[event.step]
        for step, text in list(self._unshown.items()):
            if text:
                write(text, end="")
                self._unshown[step], self._shown, self._mid_line = "", self._shown + text, text[-1] != "\n"
            if step not in self._finished:
                break
            del self._unshown[step]
            self.last, self._shown = self._shown, ""
            self.end_line()

    def end_line(self) -> None:
        if self._mid_line:
            write()
        self._mid_line = False


class Follower:
    """Text is streamed only on a terminal, unless asked for: a pipe cannot take back a dead attempt's words."""

    def __init__(self, session: Session, *, stream: bool = False, events: bool = False, asking: bool = True) -> None:
        self._session, self._events = session, events
        self._quiet = session.json or events
        self._streaming = (stream or sys.stdout.isatty()) and not self._quiet
        self._asking = asking and interactive() and not self._quiet
        self._deferred: set[str] = set()

    def follow(self, run: pb.Run, after_sequence: int = 0, after_decision: str = "") -> pb.Run:
        """Returns the run once it has ended, or waits for something that is not decided here."""
        client, text = self._session.client, _Text()
        if self._held_up(run):
            return run
        with closing(client.watch(run.id, after_sequence=after_sequence)) as stream:
            events: Iterator[pb.RunEvent] = stream
            if after_decision:
                events = itertools.dropwhile(lambda event: event.approval_decided.approval.id != after_decision, stream)
            try:
                for event in events:
                    self._show(event, text)
                    if (waiting := client.waiting_for(event)) and not self._decide(waiting):
                        break
            finally:
                text.end_line()
        run = client.call(client.orchestrator.GetRun, GetRunRequest(id=run.id))
        self._conclude(run, text.last)
        return run

    def _held_up(self, run: pb.Run) -> bool:
        """Lets earlier runs of the conversation go first. True if one of them waits for a person."""
        client = self._session.client
        if run.state != pb.RUN_STATE_QUEUED or not run.waiting_behind:
            return False
        note(f"Run {run.id} is queued behind {run.waiting_behind}, in the same conversation.")
        if (earlier := client.wait(run.waiting_behind)).state in EXITS:
            return False
        only = "" if earlier.waiting_behind else f" --run {earlier.id}"
        note(f"{earlier.id} waits for a person. See: runyard approvals list{only}", "yellow")
        return True

    def _show(self, event: pb.RunEvent, text: _Text) -> None:
        if self._events:
            write_json(event, indent=None)
        if self._streaming:
            text.take(event)
        if not self._quiet and (line := describe(event)):
            text.end_line()
            note(line)

    def _decide(self, approvals: list[pb.Approval]) -> bool:
        """Asks about each, on a terminal. True if the run can go on."""
        decided = False
        for approval in approvals:
            if approval.id not in self._deferred:
                note(card(approval), "yellow")
                decided |= self._asking and self._ask(approval)
                self._deferred.add(approval.id)
        if not decided:
            who = "a reviewer" if all(approval.approver == APPROVER_REVIEWER for approval in approvals) else "a person"
            note(f"Run {approvals[0].run_id} waits for {who}. To let it go on:", "yellow")
            for approval in approvals:
                note(f"  runyard approvals approve {approval.id}", "yellow")
        return decided

    def _ask(self, approval: pb.Approval) -> bool:
        unknown = approval.kind == pb.APPROVAL_KIND_UNKNOWN_OUTCOME
        choices = "[a]pprove running it again, it was [d]one" if unknown else "[a]pprove"
        with suppress(EOFError):
            while (answer := ask(f"{choices}, [s]kip, [r]eject the run, or decide [l]ater?").lower()) not in LATER:
                if not (decision := ANSWERS.get(answer)):
                    continue
                remark = ask("Note for the model (optional):") if decision in ("skip", "already_done") else ""
                try:
                    self._session.client.decide(approval.id, decision, note=remark)
                except RunyardError as error:
                    complain(error.message)
                    # Someone else may have decided it meanwhile.
                    return approval not in self._session.client.pending_approvals(approval.run_id)
                return True
        return False

    def _conclude(self, run: pb.Run, streamed: str) -> None:
        if run.state == pb.RUN_STATE_FAILED:
            complain(f"{run.error.message} ({run.error.reason}, run {run.id})")
        if self._quiet:
            return
        if run.state == pb.RUN_STATE_CANCELLED:
            note(f"Run {run.id} was cancelled. {run.error.message}".strip(), "yellow")
        if run.output and run.output.strip() != streamed.strip():
            write(run.output)
        if run.citations and run.state == pb.RUN_STATE_SUCCEEDED:
            write("\nSources:")
            for number, hit in cited(run.output, run.citations).items():
                write(f"  [{number}] {source(hit)}")
        if run.truncated:
            note("An answer was cut short at the model's output limit. Raise the agent's max_output_tokens.", "yellow")
        if run.model.startswith(TINY_MODEL):
            self._say_once_that_the_model_is_tiny()

    def _say_once_that_the_model_is_tiny(self) -> None:
        # With no data folder to remember it in, it is said each time.
        with suppress(FileExistsError):
            with suppress(FileNotFoundError, PermissionError):
                (self._session.settings.data_dir / "told-of-tiny-model").touch(exist_ok=False)
            note(TINY_MODEL_NOTICE, "yellow")

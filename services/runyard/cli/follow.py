"""Shows a run as it happens, and lets the person at the terminal talk to it."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial

import typer

from runyard.cli import keyboard
from runyard.cli.asking import Asking
from runyard.cli.command import Exit, Session
from runyard.cli.narration import describe, remedy, wait_card
from runyard.cli.output import write_json
from runyard.cli.terminal import complain, interactive, note, one_line, write
from runyard.client import RunView, RunyardError, changes
from runyard.client.changes import AtRest, Change, Finished
from runyard.client.view import for_somebody
from runyard.ext.citations import cited
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import APPROVER_REVIEWER, WAIT_KIND_APPROVAL, Hit

TINY_MODEL = "local/ibm-granite/granite-4.0-350m"
TINY_MODEL_NOTICE = """
That was a tiny local model (350M parameters), which makes mistakes. For a better one, do any of these:
  - set OPENAI_API_KEY, ANTHROPIC_API_KEY, GROQ_API_KEY or OPENROUTER_API_KEY
  - name a compatible server, such as Ollama or vLLM, in runyard.yaml:
      providers: {ollama: {api: openai-chat, base_url: "http://localhost:11434/v1"}}
      models: {default: [ollama/qwen3]}
      model_limits: {ollama/qwen3: {context_window: 4096}}   # as the server is set up
  - name any local model, by hub name or folder: models: {default: [local/Qwen/Qwen3-1.7B]}"""
LEAVING = ("/exit", "/quit")
EXITS = {pb.RUN_STATE_SUCCEEDED: Exit.OK, pb.RUN_STATE_FAILED: Exit.FAILED, pb.RUN_STATE_CANCELLED: Exit.FAILED}


def exit_code(run: pb.Run) -> Exit:
    return EXITS.get(run.state, Exit.WAITING)


def source(hit: Hit) -> str:
    return one_line(", ".join(filter(None, [hit.document, f"page {hit.page}" if hit.page else "", hit.heading])), 700)


class _Text:
    """Streams one step's text at a time, and holds back that of parallel steps."""

    def __init__(self) -> None:
        self._unshown: dict[str, str] = {}
        self._finished: set[str] = set()
        self._mid_line = False
        self._shown = self.last = ""

    def take(self, change: Change) -> None:
        match change:
            # An output that no step said is printed at the end, unless a member has just said it.
            case changes.TextAppended(step=step, text=text) if step:
                self._unshown[step] = self._unshown.get(step, "") + text
            case changes.StepFinished(step=step) if step in self._unshown:
                self._finished.add(step)
            case changes.TextRestarted(step=step, cause=cause) if step in self._unshown:
                if step == next(iter(self._unshown)):
                    self.end_line()
                    self._shown = ""
                    why = "its attempt died" if cause == "attempt" else "it was not the answer"
                    note(f"(that text is void: {why})", "yellow")
                del self._unshown[step]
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

    def __init__(
        self,
        session: Session,
        *,
        stream: bool = False,
        events: bool = False,
        asking: bool = True,
        steering: bool = False,
    ) -> None:
        self._session, self._events = session, events
        self._quiet = session.json or events
        self._streaming = (stream or sys.stdout.isatty()) and not self._quiet
        self._asking = asking and interactive() and not self._quiet
        # With output in a pipe, the keys may be meant for the program at its other end.
        self._steering = steering and self._asking and sys.stdout.isatty()
        self._deferred: set[str] = set()
        # Lines that were typed while the agent worked, and that its run did not take.
        self.unsent: list[str] = []

    def follow(self, run: pb.Run, after_sequence: int = 0, after_wait: str = "") -> pb.Run:
        """Returns the run once it has ended, or waits for something that is not answered here."""
        view, text = RunView(), _Text()
        if run.waiting_behind:
            note(f"Run {run.id} is queued behind {run.waiting_behind}, in the same conversation.")
        with closing(self._session.client.follow(run.id, after_sequence=after_sequence, view=view)) as stream:
            unseen = itertools.dropwhile(partial(_comes_before, after_wait), stream) if after_wait else stream
            while (rest := self._show(unseen, run.id, view, text)) and self._settle(rest):
                pass
        # A watcher's stream ends with no `Finished` if the run is deleted, which this then reports.
        run = view.run if view.run.state in EXITS else self._session.client.get(run.id)
        self._conclude(run, text.last)
        return run

    def _show(self, unseen: Iterator[Change], run_id: str, view: RunView, text: _Text) -> AtRest | None:
        """Until the run rests or ends."""
        try:
            with keyboard.listening(partial(self._steer, run_id)) if self._steering else nullcontext() as heard:
                for change in unseen:
                    if self._streaming:
                        text.take(change)
                    match change:
                        case AtRest():
                            if heard:
                                keyboard.discard()
                            return change
                        case _ if self._events and (event := changes.as_event(change, run_id)):
                            write_json(event, indent=None)
                        case changes.Logged(event=event) if self._tells(event, view) and (line := describe(event)):
                            text.end_line()
                            note(line)
        finally:
            text.end_line()
        return None

    def _tells(self, event: pb.RunEvent, view: RunView) -> bool:
        """A delay may last minutes, so even a quiet command tells of it. It speaks for the tries that fail in it."""
        return event.HasField("run_delayed") or not (self._quiet or (view.delay and event.HasField("model_failed")))

    def _steer(self, run_id: str, line: str) -> None:
        if line not in LEAVING:
            try:
                self._session.client.steer(run_id, line)
                return
            except RunyardError as error:
                note(f"The run did not take that message: {error.message}", "yellow")
        self.unsent.append(line)

    def _settle(self, rest: AtRest) -> bool:
        """Asks about each wait, on a terminal. True if the run can go on."""
        waits = for_somebody(rest.waits)
        if rest.behind:
            _say_what_waits(rest.behind, waits)
            return False
        goes_on = False
        for wait in waits:
            asking = Asking(self._session.client, wait)
            if wait.id in self._deferred or (goes_on and not asking.stands()):
                continue
            note(wait_card(wait, numbered=self._asking), "yellow")
            if self._asking and asking.settle():
                goes_on = True
                if asking.steered:
                    break
            else:
                self._deferred.add(wait.id)
        if not goes_on:
            _say_what_waits(waits[0].run_id, waits)
        return goes_on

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


def _comes_before(wait_id: str, change: Change) -> bool:
    closes = isinstance(change, changes.Logged) and change.event.wait.id == wait_id and change.event.wait.end
    return not (closes or isinstance(change, AtRest | Finished))


def _say_what_waits(run_id: str, waits: Sequence[pb.Wait]) -> None:
    who = "a person" if all(wait.kind == WAIT_KIND_APPROVAL for wait in waits) else "an answer"
    who = "a reviewer" if all(wait.approval.approver == APPROVER_REVIEWER for wait in waits) else who
    note(f"Run {run_id} waits for {who}. To let it go on:", "yellow")
    for wait in waits:
        note(f"  {remedy(wait)}", "yellow")


def carry_on(session: Session, watch: bool, run_id: str, *, after_sequence: int = 0, after_wait: str = "") -> None:
    """After a command has told a run something. With no server, the run goes on only while that command does."""
    if watch or session.one_off:
        run = Follower(session).follow(pb.Run(id=run_id), after_sequence, after_wait)
        raise typer.Exit(exit_code(run) if watch else Exit.OK)

"""What a run adds to its conversation."""

from collections.abc import Iterator, Sequence

from runyard.ext.citations import place_of
from runyard.ext.turns import tools_say, user_says
from runyard.kit.messages import copy_into
from runyard.orchestrator.steps.base import Means
from runyard.orchestrator.steps.texts import shortened
from runyard.orchestrator.steps.totals import Said
from runyard.v1.memory_pb2 import AppendTurnRequest, Turn
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_USER, Message, Part, Reference
from runyard.v1.run_pb2 import RUN_STATE_SUCCEEDED, Run

# With its attachments, a turn must fit gRPC's 64 MiB. Past this, its oldest results lose their middle.
RESULT_BYTES, SHORTENED_BYTES = 24 * 2**20, 2000


def turn_request(means: Means, run: Run) -> AppendTurnRequest:
    given, totals, options = means.spec.request, means.totals, means.options
    request = AppendTurnRequest(conversation_id=run.conversation_id, redact_pii=options.redact_pii)
    request.run_create_time.CopyFrom(run.create_time)
    turn = request.turn
    turn.CopyFrom(Turn(run_id=run.id, usage=run.usage, duration=run.active_time, activity=run.activity))
    # A first run's own history is stored, so that later requests need not send it. Its calls are left out, since
    # only the caller says that they were made.
    for message in given.history if means.run.row.turn == 1 else ():
        if words := [part for part in message.parts if part.text]:
            turn.messages.add(speaker=message.speaker, parts=words)
    opening = [Part(attachment=attachment) for attachment in given.attachments]
    turn.messages.add(speaker=SPEAKER_USER, parts=opening + [Part(text=given.input)] * bool(given.input))
    copy_into(turn.messages, _transcript(means, totals.exchange, run.output))
    turn.sources.extend(map(place_of, run.citations))
    shown = {part.tool_result.call_id for message in turn.messages for part in message.parts}
    turn.writes.extend(totals.writes.values())
    for write in turn.writes:
        write.tool_call_id = write.tool_call_id if write.tool_call_id in shown else ""
    if run.state != RUN_STATE_SUCCEEDED:
        turn.unfinished_work.extend(_behind_the_scenes(means, shown - {""}))
    _bound(turn)
    if recapped := totals.recapped:
        recap = request.recap
        recap.summary = recapped.entry.event.context_compacted.summary
        recap.position.CopyFrom(recapped.position)
        for message in recapped.entry.messages:
            recap.messages.add(speaker=message.speaker, parts=[p for p in message.parts if not p.HasField("reference")])
        recap.messages.extend(_transcript(means, totals.exchange[recapped.said :], run.output))
    remember = means.spec.agents[means.spec.root].context.use_memory and run.state == RUN_STATE_SUCCEEDED
    request.remember = remember and not (options.hold_writes or run.replay_of)
    return request


def _transcript(means: Means, exchange: Sequence[Said], output: str) -> Iterator[Message]:
    """What the first agent said, called and was told. Members and asides work behind the scenes."""
    fold, last_said = means.run.fold, ""
    for said in exchange:
        yield from _kept(said, means.spec.agents[means.spec.root].tools)
        if said.message.speaker == SPEAKER_ASSISTANT:
            last_said = "".join(part.text for part in said.message.parts)
    if output and output != last_said:
        yield Message(speaker=SPEAKER_ASSISTANT, parts=[Part(text=output)])
    yield from (user_says(fold.messages[each].input) for each in fold.unheard)


def _kept(said: Said, tools: Sequence[str]) -> list[Message]:
    """A message and its results, without the calls that the strategy answered itself, such as those to members."""
    parts = list(said.message.parts)
    calls = [part.tool_call for part in parts if part.HasField("tool_call")]
    kept = [call for call in calls if call.id in said.results or call.tool in tools]
    if len(kept) < len(calls):
        # A provider refuses signed thinking unless all the calls that it led to are there.
        parts = [part for part in parts if part.text] + [Part(tool_call=call) for call in kept]
    results = tools_say(said.results[call.id]() for call in kept if call.id in said.results)
    return [message for message in (Message(speaker=said.message.speaker, parts=parts), results) if message.parts]


def _behind_the_scenes(means: Means, shown_calls: set[str]) -> Iterator[Reference]:
    """What members and plans had found when the run failed. A member's answer stands for all that it did."""
    entries = means.run.log.entries
    answered = tuple(f"{entry.event.step}/" for entry in entries if entry.event.member_finished.output)
    for entry in entries:
        event, done = entry.event, entry.event.tool_finished
        if event.step.startswith(answered):
            continue
        told_of = event.step in means.totals.writes or (not entry.scope and entry.call.id in shown_calls)
        if output := event.member_finished.output:
            yield Reference(label="done", source=f"the agent {event.agent}", text=output)
        elif done.result and not (done.is_error or told_of):
            text = f"{done.tool} {entry.call.arguments_json}: {done.result}"
            yield Reference(label="done", source=f"a call by {event.agent}", text=text)


def _bound(turn: Turn) -> None:
    left = RESULT_BYTES
    results = [part.tool_result for message in turn.messages for part in message.parts if part.HasField("tool_result")]
    for result in reversed(results):
        if (left := left - result.ByteSize()) < 0:
            result.result = shortened(result.result, SHORTENED_BYTES)
    for work in reversed(turn.unfinished_work):
        if (left := left - work.ByteSize()) < 0:
            work.text = shortened(work.text, SHORTENED_BYTES)

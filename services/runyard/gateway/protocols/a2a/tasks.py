"""An agent as a card, and a run as a task and its updates."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from a2a.types import a2a_pb2 as a2a
from google.protobuf.json_format import ParseDict
from google.protobuf.struct_pb2 import Value

from runyard.client import RunView, changes
from runyard.client.following import Link
from runyard.client.view import ENDED, for_somebody
from runyard.ext.text import parse_json
from runyard.gateway.outcomes import shape_of_wait
from runyard.gateway.protocols import notices, progress
from runyard.kit.messages import MEDIA_TYPES
from runyard.v1 import run_pb2 as pb
from runyard.v1.agent_pb2 import Agent
from runyard.v1.message_pb2 import WAIT_KIND_APPROVAL, WAIT_KIND_QUESTION, WAIT_KIND_SIGN_IN

ANSWER = "answer"
STATES = {
    pb.RUN_STATE_QUEUED: a2a.TASK_STATE_SUBMITTED,
    pb.RUN_STATE_SUCCEEDED: a2a.TASK_STATE_COMPLETED,
    pb.RUN_STATE_FAILED: a2a.TASK_STATE_FAILED,
    pb.RUN_STATE_CANCELLED: a2a.TASK_STATE_CANCELED,
}


def card_of(agent: Agent, url: str) -> a2a.AgentCard:
    """It has what a list of agents shows a member, and never the instructions, tools or examples."""
    description = agent.description or f"The agent {agent.name}."
    bearer = a2a.HTTPAuthSecurityScheme(scheme="Bearer", description="An API key, or a JWT of a configured issuer.")
    return a2a.AgentCard(
        name=agent.name,
        description=description,
        version=str(agent.version),
        supported_interfaces=[
            a2a.AgentInterface(url=url, protocol_binding=binding, protocol_version="1.0")
            for binding in ("JSONRPC", "HTTP+JSON")
        ],
        capabilities=a2a.AgentCapabilities(streaming=True, push_notifications=False),
        security_schemes={"bearer": a2a.SecurityScheme(http_auth_security_scheme=bearer)},
        security_requirements=[a2a.SecurityRequirement(schemes={"bearer": a2a.StringList()})],
        default_input_modes=["application/json", *([] if agent.input_schema_json else ["text/plain", *MEDIA_TYPES])],
        default_output_modes=["text/plain"],
        skills=[a2a.AgentSkill(id=agent.name, name=agent.name, description=description, tags=["agent"])],
    )


def _message(run: pb.Run, key: str, role: a2a.Role, text: str) -> a2a.Message:
    parts, context = [a2a.Part(text=text)], run.conversation_id
    return a2a.Message(message_id=f"{run.id}-{key}", task_id=run.id, context_id=context, role=role, parts=parts)


def status_of(base_url: str, run: pb.Run, waits: Sequence[pb.Wait]) -> a2a.TaskStatus:
    """`waits` are those of the run, or of the one that it is queued behind."""
    times = [run.create_time, run.end_time, *(wait.create_time for wait in waits)]
    status = a2a.TaskStatus(
        state=STATES.get(run.state, a2a.TASK_STATE_WORKING), timestamp=max(times, key=lambda time: time.ToNanoseconds())
    )
    if run.state in ENDED and (caveats := progress.caveats(run)):
        status.message.CopyFrom(_message(run, "end", a2a.ROLE_AGENT, "\n\n".join(caveats)))
    elif run.state not in ENDED and (waits := for_somebody(waits)):
        kinds, text = {wait.kind for wait in waits}, notices.waiting(base_url, waits)
        if WAIT_KIND_APPROVAL in kinds:
            text += "\n\nA person must decide this. No reply in text approves it."
        status.state = a2a.TASK_STATE_AUTH_REQUIRED if WAIT_KIND_SIGN_IN in kinds else a2a.TASK_STATE_INPUT_REQUIRED
        status.message.CopyFrom(_message(run, waits[-1].id, a2a.ROLE_AGENT, text))
        shapes = [shape_of_wait(wait).model_dump(mode="json", by_alias=True, exclude_none=True) for wait in waits]
        status.message.parts.add(data=ParseDict({"waits": shapes}, Value()), media_type="application/json")
    elif run.HasField("delay"):
        key = str(run.delay.retry_time.ToMilliseconds())
        status.state = a2a.TASK_STATE_WORKING
        status.message.CopyFrom(_message(run, key, a2a.ROLE_AGENT, progress.delayed(run.delay)))
    return status


def _answer(text: str) -> a2a.Artifact:
    return a2a.Artifact(artifact_id=ANSWER, name=ANSWER, parts=[a2a.Part(text=text)])


def _file(artifact: pb.Artifact) -> a2a.Artifact:
    part = a2a.Part(text=artifact.text, filename=artifact.name, media_type=artifact.media_type)
    return a2a.Artifact(artifact_id=f"file:{artifact.name}", name=artifact.name, parts=[part])


def _history(run: pb.Run, events: Sequence[pb.RunEvent]) -> Iterator[a2a.Message]:
    yield _message(run, "input", a2a.ROLE_USER, run.input)
    for event in events:
        wait, key = event.wait, str(event.sequence)
        if event.HasField("run_steered"):
            yield _message(run, key, a2a.ROLE_USER, event.run_steered.input)
        elif wait.kind == WAIT_KIND_QUESTION and wait.end == pb.WAIT_END_ANSWERED:
            yield _message(run, wait.id, a2a.ROLE_AGENT, wait.prompt)
            is_text = wait.answer_json.startswith('"')
            yield _message(run, key, a2a.ROLE_USER, parse_json(wait.answer_json) if is_text else wait.answer_json)


def task_of(run: pb.Run, status: a2a.TaskStatus, events: Sequence[pb.RunEvent]) -> a2a.Task:
    files = {event.artifact.name: event.artifact for event in events if event.HasField("artifact")}
    artifacts = [_answer(run.output)] * (run.state == pb.RUN_STATE_SUCCEEDED) + list(map(_file, files.values()))
    return a2a.Task(
        id=run.id, context_id=run.conversation_id, status=status, artifacts=artifacts, history=_history(run, events)
    )


async def updates(
    link: Link, base_url: str, run: pb.Run, after_sequence: int, stop_at_rest: bool
) -> AsyncGenerator[a2a.StreamResponse, None]:
    """The answer is one artifact. An update that does not `append` replaces it, which is how text is taken back."""
    view, sent = RunView(run), list[str]()

    def status(now: a2a.TaskStatus) -> a2a.StreamResponse:
        update = a2a.TaskStatusUpdateEvent(task_id=run.id, context_id=run.conversation_id, status=now)
        return a2a.StreamResponse(status_update=update)

    def artifact(piece: a2a.Artifact, append: bool = False, last: bool = False) -> a2a.StreamResponse:
        update = a2a.TaskArtifactUpdateEvent(
            task_id=run.id, context_id=run.conversation_id, artifact=piece, append=append, last_chunk=last
        )
        return a2a.StreamResponse(artifact_update=update)

    async with aclosing(link.follow(view, after_sequence)) as stream:
        async for change in stream:
            match change:
                case changes.TextAppended(is_answer=True, text=text, offset=offset):
                    if not offset:
                        sent.clear()
                    yield artifact(_answer(text), append=bool(sent))
                    sent.append(text)
                case changes.TextRestarted(is_answer=True) if sent:
                    sent.clear()
                    yield artifact(_answer(""))
                case changes.Logged(event=event) if event.HasField("artifact"):
                    yield artifact(_file(event.artifact), last=True)
                case changes.AtRest(waits=waits):
                    yield status(status_of(base_url, view.run, waits))
                    if stop_at_rest:
                        return
                case changes.Finished(run=ended):
                    if ended.state == pb.RUN_STATE_SUCCEEDED:
                        is_whole = bool(sent) and "".join(sent) == ended.output
                        yield artifact(_answer("" if is_whole else ended.output), append=is_whole, last=True)
                    yield status(status_of(base_url, ended, []))
                case _ if news := progress.describe(change):
                    message = _message(run, str(view.sequence), a2a.ROLE_AGENT, news)
                    working = a2a.TaskStatus(state=a2a.TASK_STATE_WORKING, message=message)
                    working.timestamp.GetCurrentTime()
                    yield status(working)

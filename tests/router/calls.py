"""Makes router calls over gRPC, and reads what came back."""

from dataclasses import dataclass, field

import grpc

from runyard.kit.errors import RunyardError, from_rpc
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_TOOL, SPEAKER_USER, Message, Part, ToolCall, ToolResult
from runyard.v1.router_pb2 import GenerateRequest, ListModelsRequest


def _message(speaker, parts):
    return Message(speaker=speaker, parts=[Part(text=part) if isinstance(part, str) else part for part in parts])


def user(*parts):
    return _message(SPEAKER_USER, parts)


def assistant(*parts):
    return _message(SPEAKER_ASSISTANT, parts)


def tool_call(id, tool="lookup", arguments="{}"):
    return Part(tool_call=ToolCall(id=id, tool=tool, arguments_json=arguments))


def results(by_id):
    return _message(SPEAKER_TOOL, [Part(tool_result=ToolResult(call_id=id, result=text)) for id, text in by_id.items()])


@dataclass
class Outcome:
    events: list = field(default_factory=list)
    error: RunyardError | None = None

    def of(self, kind):
        return [getattr(event, kind) for event in self.events if event.HasField(kind)]

    @property
    def kinds(self):
        return [event.WhichOneof("event") for event in self.events]

    @property
    def completion(self):
        assert self.error is None
        return self.events[-1].completion

    @property
    def text(self):
        return "".join(part.text for part in self.completion.message.parts)

    @property
    def calls(self):
        return [part.tool_call for part in self.completion.message.parts if part.HasField("tool_call")]

    @property
    def tried(self):
        return [attempt.model for attempt in self.of("attempt_started")]


def request_for(*models, **fields):
    return GenerateRequest(models=models, **{"messages": [user("hi")], **fields})


async def generate(stubs, *models, **fields):
    outcome = Outcome()
    try:
        async for event in stubs.router.Generate(request_for(*models, **fields)):
            outcome.events.append(event)
    except grpc.aio.AioRpcError as failure:
        outcome.error = from_rpc(failure)
    return outcome


async def statuses(stubs, *models):
    return (await stubs.router.ListModels(ListModelsRequest(models=models))).models

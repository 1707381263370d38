"""The two kinds of request, read into one form. Names that are not mentioned here are accepted and ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from runyard.ext.text import dump_json
from runyard.gateway.protocols.inputs import encoded_part, invalid, unsupported
from runyard.gateway.protocols.transcript import Transcript, caller_tool, text_of
from runyard.v1.agent_pb2 import Limits
from runyard.v1.message_pb2 import ModelSettings, Part
from runyard.v1.run_pb2 import CreateRunRequest, RunOptions

# What would change the answer and cannot be honoured, with the values that ask for nothing, beside empty ones.
REFUSED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "modalities": (["text"],),
    "function_call": ("none",),
    **dict.fromkeys(["audio", "conversation", "functions", "logit_bias", "logprobs", "moderation", "prompt"], ()),
    **dict.fromkeys(["stop", "top_logprobs"], ()),
}
LABEL_LENGTH = 256
Count = Annotated[int, Field(ge=1, lt=2**31)]


class Loose(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _flat(cls, values: Any) -> Any:
        """Null is absent. What Chat Completions nests under the name of its `type`, Responses has beside it."""
        if not isinstance(values, dict):
            return values
        nested = values.get(kind) if isinstance(kind := values.get("type", "function"), str) else None
        flat = values | nested if isinstance(nested, dict) else values
        return {key: value for key, value in flat.items() if value is not None}


class Piece(Loose):
    type: str
    text: str = ""
    refusal: str = ""
    url: str = ""
    image_url: Any = ""
    file_data: str = ""
    filename: str = ""

    def part(self, field: str) -> Part:
        if self.type in ("text", "input_text", "output_text", "refusal"):
            return Part(text=self.text or self.refusal)
        if self.type not in ("image_url", "input_image", "file", "input_file"):
            raise unsupported(field, f"content of the type {self.type!r} is not supported")
        if not (data := self.url or self.file_data or self.image_url) or not isinstance(data, str):
            raise unsupported(field, "Runyard keeps no files and fetches no URL; send the content as a data: URL")
        return encoded_part(field, data, name=self.filename)


Content = Annotated[list[Piece], BeforeValidator(lambda v: [{"type": "text", "text": v}] if isinstance(v, str) else v)]


class Call(Loose):
    id: str
    name: str
    arguments: str = ""


class Item(Loose):
    """A message of either kind of request, or another item of a Responses input."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant", "tool"] | None = None
    content: Content = []
    tool_calls: list[Call] = []
    tool_call_id: str = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = []

    def add_to(self, transcript: Transcript, field: str) -> None:
        name, pieces = ("output", self.output) if self.output else ("content", self.content)
        parts = [piece.part(f"{field}.{name}.{at}") for at, piece in enumerate(pieces)]
        if self.role != "user" and any(part.HasField("attachment") for part in parts):
            raise unsupported(f"{field}.{name}", "only a user's message may hold an image or a PDF")
        if self.type == "function_call":
            transcript.add_call(self.call_id, self.name, self.arguments)
        elif self.type == "function_call_output" or self.role == "tool":
            transcript.add_result(self.call_id or self.tool_call_id, text_of(parts))
        elif self.type != "message":
            if self.type != "reasoning":
                raise unsupported(f"{field}.type", f"{self.type!r} is not supported; send messages and function calls")
        elif not self.role:
            raise invalid(f"{field}.role", "a message needs a role")
        else:
            transcript.add(self.role, parts)
            for call in self.tool_calls:
                transcript.add_call(call.id, call.name, call.arguments)


class Tool(Loose):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Choice(Loose):
    type: Literal["function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "required"
    tools: list[Tool] = []


class Format(Loose):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    given_schema: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class Text(Loose):
    format: Format = Format()


class Reasoning(Loose):
    effort: str | None = None


class StreamOptions(Loose):
    include_usage: bool = False


class Asked(Loose):
    """What the two have in common."""

    model: str = Field(min_length=1)
    stream: bool = False
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    temperature: float | None = Field(default=None, ge=0, le=2)
    user: str = ""
    safety_identifier: str = ""
    metadata: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, values: dict[str, Any]) -> Any:
        for name, harmless in REFUSED.items():
            if values.get(name) and values[name] not in harmless:
                raise unsupported(name)
        if values.get("web_search_options") is not None:
            raise unsupported("web_search_options", "give the agent the tool web_search instead")
        return values

    @property
    def must_call(self) -> bool:
        choice = self.tool_choice
        return (choice.mode if isinstance(choice, Choice) else choice) == "required"

    def _offered(self) -> list[Tool]:
        for at, tool in enumerate(self.tools):
            if tool.type != "function":
                raise unsupported(f"tools.{at}.type", f"only functions are supported, and not {tool.type!r}")
        if not isinstance(choice := self.tool_choice, Choice):
            return [] if choice == "none" else self.tools
        names = {choice.name, *(tool.name for tool in choice.tools)}
        return [tool for tool in self.tools if tool.name in names]

    def _request(self, transcript: Transcript, shape: Format, most: int | None, effort: str | None) -> CreateRunRequest:
        request, tools = transcript.request(), self._offered()
        if self.must_call:
            if not tools:
                raise invalid("tool_choice", "it asks for a call, and `tools` has no such function")
            demand = f"Call {' or '.join(tool.name for tool in tools)} before you answer."
            request.instructions = f"{request.instructions}\n\n{demand}".strip()
        request.agent = self.model
        request.labels.update({key: str(value)[:LABEL_LENGTH] for key, value in self.metadata.items()})
        request.caller_tools.extend(caller_tool(tool.name, tool.description, tool.parameters) for tool in tools)
        request.options.MergeFrom(
            RunOptions(
                serial_tools=not self.parallel_tool_calls,
                output_schema_json="" if shape.type == "text" else dump_json(shape.given_schema),
                model_settings=ModelSettings(
                    temperature=self.temperature, max_output_tokens=most or 0, effort=effort or ""
                ),
            )
        )
        return request


def _transcript(items: list[Item], field: str, instructions: str = "") -> Transcript:
    transcript = Transcript()
    transcript.instructions.append(instructions)
    for at, item in enumerate(items):
        item.add_to(transcript, f"{field}.{at}")
    return transcript


class ChatRequest(Asked):
    messages: list[Item] = Field(min_length=1)
    response_format: Format = Format()
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    reasoning_effort: str | None = None
    stream_options: StreamOptions = StreamOptions()

    def read(self) -> tuple[Transcript, CreateRunRequest]:
        transcript, most = _transcript(self.messages, "messages"), self.max_completion_tokens or self.max_tokens
        return transcript, self._request(transcript, self.response_format, most, self.reasoning_effort)


class ResponsesRequest(Asked):
    input: Annotated[
        list[Item], BeforeValidator(lambda v: [{"role": "user", "content": v}] if isinstance(v, str) else v)
    ]
    instructions: str | None = None
    previous_response_id: str | None = None
    background: bool = False
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Count | None = None
    max_tool_calls: Count | None = None

    def read(self) -> tuple[Transcript, CreateRunRequest]:
        transcript = _transcript(self.input, "input", self.instructions or "")
        request = self._request(transcript, self.text.format, self.max_output_tokens, self.reasoning.effort)
        if self.max_tool_calls:
            request.options.limits.CopyFrom(Limits(max_tool_calls=self.max_tool_calls))
        return transcript, request

"""The JSON of the REST routes. It is checked and documented from here."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from starlette.responses import Response

from runyard.kit.errors import InvalidArgument

MAX_FAULTS = 20
NOT_AN_OBJECT = 'must be an object, as in {"input": {"content": "Hello"}}'
Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00]*$")]
Names = Annotated[list[Name], Field(max_length=250)]
# A constraint makes pydantic refuse lone surrogates, which protobuf cannot carry.
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


def bad_request(error: ValidationError, not_an_object: str = "must be an object") -> InvalidArgument:
    fields = {
        ".".join(map(str, fault["loc"])): not_an_object if fault["type"] == "model_type" else fault["msg"]
        for fault in error.errors()[:MAX_FAULTS]
    }
    message = "; ".join(f"{field}: {problem}" for field, problem in fields.items())
    return InvalidArgument("BAD_REQUEST", message, fields=fields)


class Shape(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, extra="forbid", strict=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise bad_request(error, NOT_AN_OBJECT) from None

    def text(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_none=True)

    def as_response(self, status: int = 200, headers: dict[str, str] | None = None) -> Response:
        return Response(self.text(), status, headers, "application/json")


class Input(Shape):
    type: Literal["text"] = "text"
    content: Text


class ExecutionOptions(Shape):
    max_steps: Annotated[Count, Field(ge=1)] | None = None
    """The most model calls by one agent."""
    parallel_tool_execution: bool = False
    """Make one step's tool calls at once, and not in turn."""


class AgentOptions(Shape):
    allowed_agents: Annotated[Names, Field(min_length=1)] | None = None
    """`adaptive` runs if it is listed, and otherwise the first."""


class ToolOptions(Shape):
    allowed_tools: Names | None = None
    """An empty list allows none."""
    max_tool_calls: Count | None = None


class ModelOptions(Shape):
    preferred_model: Name | None = None
    """`provider/model`, an alias, or the bare name of one of the agent's models."""
    fallback_models: Names = Field(default=[])
    """Tried after it, in order."""
    preferred_provider: Name | None = None
    """The provider of `preferredModel`. Alone, it picks the agent's models of that provider."""


class ContextOptions(Shape):
    history_window: Annotated[int, Field(ge=1, le=50)] | None = None
    """How many of the conversation's messages the model sees."""
    include_history: bool = True
    use_memory: bool | None = None
    use_rag: bool = False
    """Search every collection that the caller can read."""
    rag_query: Annotated[str, Field(min_length=0)] | None = None
    """What to search for, in place of the input."""


class ResponseOptions(Shape):
    include_intermediate_steps: bool = False
    """List the plan, each tool's result and each model's text."""


class SecurityOptions(Shape):
    enable_pii_filtering: bool = False
    """Keep personal data from the model."""


class Options(Shape):
    """A member can only narrow the agent's tools and models, and lower its limits."""

    execution: ExecutionOptions = ExecutionOptions()
    agents: AgentOptions = AgentOptions()
    tools: ToolOptions = ToolOptions()
    models: ModelOptions = ModelOptions()
    context: ContextOptions = ContextOptions()
    response: ResponseOptions = ResponseOptions()
    security: SecurityOptions = SecurityOptions()


class CallerTool(Shape):
    name: Name
    description: Annotated[str, Field(min_length=0)] = ""
    input_schema: dict[str, Any] | None = None
    """The JSON Schema of its arguments."""


class Orchestrate(Shape):
    conversation_id: Name | None = None
    input: Input
    options: Options = Options()
    caller_tools: Annotated[list[CallerTool], Field(max_length=128)] = Field(default=[])
    """Tools that the caller answers. A call to one comes back as a wait."""
    credentials: Annotated[dict[Name, Text], Field(max_length=100)] = Field(default={}, repr=False)
    """The user's tokens for tools, by the name of the credential."""
    labels: dict[Name, Annotated[str, Field(min_length=0)]] = Field(default={})
    """To find the run by. No model sees them."""


class Steering(Shape):
    input: Input


class WaitAnswer(Shape):
    answer: Any = None
    """It must fit the wait's `answerSchema`."""
    is_error: bool = False
    """The tool failed, or the user declines. `answer` may say why."""


class Event(Shape):
    name: Name
    data: Any = None


class IntermediateStep(Shape):
    step: int
    action: str
    observation: str


class AnswerMetadata(Shape):
    agent_used: str
    tools_called: list[str]
    intermediate_steps: list[IntermediateStep] | None = None
    truncated: bool | None = None
    """Present if an answer was cut short at the model's output limit."""


class Answer(Shape):
    id: str
    role: Literal["assistant"] = "assistant"
    content: str
    content_type: Literal["text"] = "text"
    created_at: str
    metadata: AnswerMetadata


class Tokens(Shape):
    input: int
    output: int


class Activity(Shape):
    agent: str
    steps: int
    tool_calls: int


class RunMetadata(Shape):
    model_used: str
    tokens_used: Tokens
    estimated_cost: float
    """USD."""
    unpriced: bool | None = None
    """Present if a model had no price. The cost is then unknown, and `estimatedCost` covers only the others."""
    agent_activity: list[Activity]
    execution_time: int
    """Milliseconds, not counting waits."""


class Answered(Shape):
    conversation_id: str
    run_id: str
    message: Answer
    metadata: RunMetadata


class Wait(Shape):
    id: str
    run_id: str
    kind: str
    """`approval`, `question`, `caller_tool`, `timer`, `event` or `sign_in`. More may come."""
    name: str | None = None
    """Of the tool, the event or the credential."""
    prompt: str | None = None
    arguments: Any = None
    """Of the call that waits."""
    answer_schema: Any = None
    """The JSON Schema that an answer must fit."""
    url: str | None = None
    """Where to sign in."""
    expires_at: str | None = None
    approval: dict[str, Any] | None = None
    """An approval's card, as a runyard.v1.Approval."""


class Delay(Shape):
    reason: str
    message: str
    retry_at: str


class Unfinished(Shape):
    conversation_id: str
    run_id: str
    status: Literal["queued", "running", "waiting"]
    approval_ids: list[str]
    """What a person must decide, for this run or for the one that it is queued behind."""
    waits: list[Wait]
    """All that is waited for, by the same run."""
    delay: Delay | None = None
    """Present while the run sits out a provider's outage or rate limit."""


class AgentTotals(Shape):
    invocations: int
    average_steps: float


class Analytics(Shape):
    conversation_id: str
    total_messages: int
    average_response_time: float
    """Milliseconds."""
    tool_usage: dict[str, int]
    total_tokens_used: int
    estimated_total_cost: float
    unpriced: bool | None = None
    """Present if a model had no price. The cost is then unknown, and the total covers only the others."""
    agent_activity: dict[str, AgentTotals]


class Fired(Shape):
    run_id: str | None = None
    """Absent if the firing was skipped because the trigger's last run is unfinished."""


class Failure(Shape):
    code: str
    """A gRPC status in lower case."""
    reason: str
    """A stable name for the cause."""
    message: str
    fields: dict[str, str] = Field(default={})
    """The problem with each field at fault."""
    conversation_id: str | None = None
    run_id: str | None = None
    """Set if a run was made, and failed or was cancelled."""

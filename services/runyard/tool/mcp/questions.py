"""An MCP server's questions. Their state travels in the `Need`, so that any replica can take the answer."""

import hashlib

import mcp_types as types
from pydantic import BaseModel, ValidationError

from runyard.ext import ToolError
from runyard.ext.schemas import compile_schema
from runyard.ext.text import clean, dump_json, parse_json
from runyard.tool.calls import InNeed
from runyard.v1.message_pb2 import WAIT_KIND_QUESTION
from runyard.v1.tool_pb2 import Need, NeedMet

MAX_QUESTIONS = 20
MAX_STATE_BYTES = 256 * 1024
DONE = {"type": "string", "enum": ["Done"]}


class _State(BaseModel):
    asked: int = 0
    # A digest of each question, in order. The last may still lack its answer.
    questions: list[str] = []
    answers: list[str] = []
    # The result with which a server of the stateless revision asked, and how many questions came before it.
    round: types.InputRequiredResult | None = None
    before_round: int = 0


class Dialogue:
    """The questions of one call. If the call has to start again, those that come again get the same answers."""

    def __init__(self, tool: str, met: NeedMet | None) -> None:
        self._tool, self._state = tool, _State()
        if met and met.need.kind == WAIT_KIND_QUESTION:
            try:
                self._state = _State.model_validate_json(met.need.state)
            except ValidationError:
                raise ToolError("The answer belongs to no question of this tool.") from None
            self.take(met)
        self._position = self._state.before_round

    @property
    def round(self) -> types.InputRequiredResult | None:
        return self._state.round

    def take(self, met: NeedMet) -> None:
        self._state.answers.append(met.answer_json)

    def begin(self, round: types.InputRequiredResult) -> None:
        self._state.round, self._state.before_round = round, self._position

    def start_again(self) -> None:
        self._state.round = None
        self._position = self._state.before_round = 0

    def responses(self) -> dict[str, types.InputResponse] | None:
        """For all that the round asks. Raises InNeed for the first question that has no answer yet."""
        responses: dict[str, types.InputResponse] = {}
        for key, request in ((self.round and self.round.input_requests) or {}).items():
            if not isinstance(request, types.ElicitRequest):
                raise ToolError(f"The server asked for {request.method}, which Runyard does not offer.")
            responses[key] = self.reply(request.params)
        return responses or None

    def reply(self, question: types.ElicitRequestParams) -> types.ElicitResult:
        """Raises InNeed if the question has no answer yet."""
        state, need = self._state, self._need(question)
        digest = hashlib.sha256(dump_json([need.prompt, need.schema_json, need.url]).encode()).hexdigest()[:16]
        if state.questions[self._position : len(state.answers)][:1] == [digest]:
            self._position += 1
            return _result(state.answers[self._position - 1], is_form=not need.url)
        state.questions[self._position :], state.answers[self._position :] = [digest], []
        state.asked += 1
        need.state = state.model_dump_json(exclude_none=True)
        if state.asked > MAX_QUESTIONS or need.ByteSize() > MAX_STATE_BYTES:
            raise ToolError(
                f"The server asks more than {MAX_QUESTIONS} questions, or one over {MAX_STATE_BYTES} bytes."
            )
        raise InNeed(need)

    def _need(self, question: types.ElicitRequestParams) -> Need:
        need = Need(kind=WAIT_KIND_QUESTION, name=self._tool, prompt=clean(question.message))
        if isinstance(question, types.ElicitRequestFormParams):
            need.schema_json = dump_json(question.requested_schema)
        elif question.url.startswith(("https://", "http://")):
            need.url, need.schema_json = clean(question.url), dump_json(DONE)
        else:
            raise ToolError("The server asked for a link to be opened that is not a web address.")
        try:
            compile_schema(need.schema_json)
        except ValueError as error:
            raise ToolError(f"The server asked a question whose schema cannot be used: {error}") from None
        return need


def _result(answer_json: str, *, is_form: bool) -> types.ElicitResult:
    if not answer_json:
        return types.ElicitResult(action="decline")
    try:
        return types.ElicitResult(action="accept", content=parse_json(answer_json) if is_form else None)
    except ValueError:
        raise ToolError("The answer cannot be sent: MCP takes only an object of plain values.") from None

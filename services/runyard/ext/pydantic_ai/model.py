"""The model that pydantic-ai sees. Each request is a step of the run, and goes through the router."""

from decimal import Decimal
from typing import Any

from pydantic_ai import FunctionToolset, RequestUsage, RunContext, ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings

from runyard.ext.loop import READ_RESULT
from runyard.ext.pydantic_ai.messages import SYSTEM, response_parts, to_runyard
from runyard.ext.pydantic_ai.session import current
from runyard.ext.text import clean, dump_json
from runyard.v1.message_pb2 import ToolCall, ToolDefinition

# The run itself offers this tool, once earlier results have left the model's window.
REREADING = FunctionToolset[Any](id="runyard")


@REREADING.tool(name=READ_RESULT, durable=False)
async def _reread(ctx: RunContext[Any], **arguments: Any) -> str:
    session = current.get()
    call = ToolCall(id=ctx.tool_call_id or "", tool=READ_RESULT, arguments_json=dump_json(arguments))
    [result] = await session.run.tools(session.key(call.id, READ_RESULT), [call])
    if result.is_error:
        raise ToolFailed(result.result)
    return result.numbered or result.result


class RouterModel(Model):
    def __init__(self) -> None:
        super().__init__(profile=ModelProfile(supports_json_schema_output=True, supported_native_tools=frozenset()))

    @property
    def model_name(self) -> str:
        return "router"

    @property
    def system(self) -> str:
        return SYSTEM

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        session = current.get()
        _, wanted = self.prepare_request(None, model_request_parameters)
        system, said = to_runyard(messages)
        # The run knows its earlier turns by their identity.
        if said[: len(session.history)] == list(session.history):
            said[: len(session.history)] = session.history
        system += [clean(part.content) for part in self._get_instruction_parts(messages, wanted) or ()]
        tools = [
            ToolDefinition(
                name=name, description=tool.description or "", input_schema_json=dump_json(tool.parameters_json_schema)
            )
            for name, tool in wanted.declared_tool_defs.items()
            if tool.toolset_id != REREADING.id
        ]
        native = wanted.output_object if wanted.output_mode == "native" else None
        reply = await session.run.model(
            session.next_step(),
            said,
            tools=tools,
            instructions="\n\n".join(system),
            output_schema_json=dump_json(native.json_schema) if native else "",
        )
        session.said, spent = reply.text, reply.usage
        usage = RequestUsage(
            input_tokens=spent.input_tokens,
            output_tokens=spent.output_tokens,
            cache_read_tokens=spent.cache_read_tokens,
            cache_write_tokens=spent.cache_write_tokens,
            cost=None if spent.unpriced else Decimal(repr(spent.cost_usd)),
        )
        return ModelResponse(response_parts(reply.message), usage=usage, model_name=reply.model, provider_name=SYSTEM)

"""Runyard as one of pydantic-ai's durable engines: each of its operations becomes a step of the run."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolCallPart, ToolDefinition, ToolDenied
from pydantic_ai.capabilities import RawToolArgs, ValidatedToolArgs, WrapToolValidateHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    CapabilityOperationId,
    DurabilityEngineSpec,
    DurableOperation,
    DurableOperationBackend,
    DurableOperationId,
    ModelRequestId,
    ModelRequestParams,
    ToolsetCallToolId,
    ToolsetValidateToolArgumentsId,
    durable_unit_scope,
)
from pydantic_ai.exceptions import UserError
from pydantic_core import from_json

from runyard.ext.pydantic_ai.model import RouterModel
from runyard.ext.pydantic_ai.session import as_json, current
from runyard.ext.text import dump_json, parse_json
from runyard.v1.run_pb2 import DECISION_APPROVE

ROUTER = RouterModel()


class _Step:
    def __init__(self, operation: DurableOperation[Any, Any, Any]) -> None:
        self.operation = operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        session, load = current.get(), self.operation.result_codec.load
        match self.operation.operation_id:
            case ModelRequestId():
                return await self._ask_model(params)
            case ToolsetCallToolId(toolset_id=toolset):
                function = session.functions.get((toolset, getattr(params.tool, "original_name", None) or params.name))
                if function is None:
                    raise UserError(f"the tool {params.name!r} was added after durable() was called")
                return load(await function.request(session, params))
            case ToolsetValidateToolArgumentsId():
                return load(await self._recorded(session.key(params.ctx.tool_call_id, "validate"), params))
            case CapabilityOperationId(capability_id=capability, operation=name):
                about = params.run_context.tool_call_id or "run"
                return load(await self._recorded(session.key(about, capability, name), params))
            case other:
                raise UserError(f"Runyard has no step for {type(other).__name__.removesuffix('Id')}")

    @staticmethod
    async def _ask_model(params: ModelRequestParams) -> Any:
        if params.model_id is not None:
            raise UserError(f"a capability chose the model {params.model_id!r}; give models to durable(model=[...])")
        capabilities = params.run_context.root_capability
        model = (capabilities and capabilities.get_wrapper_model(ROUTER)) or ROUTER
        return await model.request(params.messages, params.model_settings, params.model_request_parameters)

    async def _recorded(self, key: str, params: Any) -> Any:
        async def work() -> str:
            with durable_unit_scope():
                return dump_json(self.operation.result_codec.dump(await self.operation.handler(params)))

        return parse_json(await current.get().run.record(key, work))


class Steps(DurableOperationBackend[dict[str, Any]]):
    def __init__(self) -> None:
        # All that the agent can ask for, but for its model's operations.
        self.operations: dict[DurableOperationId, DurableOperation[Any, Any, Any]] = {}

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> Any:
        if operation.config_role != "model":
            self.operations[operation.operation_id] = operation
        return _Step(operation)

    def config_for_tool(self, operation: object, *, tool: object | None, tool_name: str) -> dict[str, Any]:
        return {}

    def registrations(self) -> Sequence[Any]:
        return ()


class RunyardDurability(BaseDurabilityCapability[Any]):
    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name="Runyard",
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=JSON_CODEC,
        wrapped_toolset_kinds=frozenset({"function"}),
        toolset_lifecycles={"function": "enter-never"},
        # A run can tell that it waits only for branches that it started itself, and pydantic-ai starts its own.
        sequential_tools_in_durable_context=True,
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.steps = Steps()

    @property
    def in_durable_context(self) -> bool:
        return current.get(None) is not None

    def get_durable_operation_backend(self) -> Steps:
        return self.steps

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: RawToolArgs,
        handler: WrapToolValidateHandler,
    ) -> ValidatedToolArgs:
        validated = await handler(args)
        if session := current.get(None):
            written = from_json(args or "{}") if isinstance(args, str) else args
            session.arguments[call.tool_call_id] = as_json(written), as_json(validated)
        return validated

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """What pydantic-ai would have its caller approve goes to a person."""
        if (session := current.get(None)) is None:
            return None
        if requests.calls:
            raise UserError(f"the tool {requests.calls[0].tool_name!r} deferred its call, which Runyard cannot answer")
        results = DeferredToolResults()
        for call in requests.approvals:
            answer: bool | ToolDenied = True
            # A function with `requires_approval` gets a card of its own as it is called.
            if ctx.tools[call.tool_name].kind != "unapproved":
                question = f"May the agent call {call.tool_name} with {call.args_as_json_str()}?"
                card = await session.run.ask(session.key(call.tool_call_id, "approve"), question)
                answer = card.decision == DECISION_APPROVE or ToolDenied(f"The call was skipped. {card.note}".strip())
            results.approvals[call.tool_call_id] = answer
        return results

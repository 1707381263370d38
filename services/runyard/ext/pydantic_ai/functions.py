"""An agent's functions as Runyard tools: both ends of a call, from the orchestrator to the tool service and back."""

import inspect
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from pydantic import ValidationError
from pydantic_ai import Agent, FunctionToolset, RunUsage
from pydantic_ai.durable_exec import (
    DurabilityEngineSpec,
    DurableOperation,
    DurableRunContext,
    ToolsetCallToolParams,
    durable_unit_scope,
)

from runyard.ext import OutcomeUnknown, Tool, ToolContext, ToolError
from runyard.ext.pydantic_ai.session import Session, as_json
from runyard.ext.text import dump_json, parse_json
from runyard.v1.message_pb2 import ToolCall, ToolResult

# Takes whose call it is. It may be async, or give an async context manager, such as a connection.
DepsFactory: TypeAlias = Callable[[ToolContext], Any]
Operation: TypeAlias = DurableOperation[ToolsetCallToolParams, Any, Any]
# pydantic-ai's own record of how a call ended, as JSON.
Outcome: TypeAlias = dict[str, Any]

# The var that carries a call's part of pydantic-ai's run context.
CONTEXT = "pydantic_ai"
# Most results are logged as the text that the model reads. One that holds more is logged whole, after this mark.
WHOLE = "pydantic-ai outcome: "
RETRY = "\n\nFix the errors and try again."
# They are small, and the same whenever the run resumes.
_CARRIED = {
    *("run_id", "conversation_id", "user_id", "run_step", "partial_output", "retry", "retries", "max_retries"),
    *("tool_call_id", "tool_name", "tool_call_approved", "tool_call_metadata"),
    *("capability_active", "_capability_state", "_tool_capability_id"),
}


@asynccontextmanager
async def deps_for(factory: DepsFactory, caller: ToolContext) -> AsyncIterator[Any]:
    made = factory(caller)
    if isinstance(made, AbstractAsyncContextManager):
        async with made as deps:
            yield deps
    else:
        yield await made if inspect.isawaitable(made) else made


@dataclass(frozen=True)
class Function:
    agent: Agent[Any, Any]
    engine: DurabilityEngineSpec
    toolset: FunctionToolset[Any]
    name: str
    # pydantic-ai's own ways to call the toolset's functions, and to run their `args_validator`.
    call: Operation
    validate: Operation
    deps: DepsFactory
    # Without its `run`.
    declared: Tool

    def as_tool(self) -> Tool:
        return replace(self.declared, run=self._serve)

    async def request(self, session: Session, params: ToolsetCallToolParams) -> Outcome:
        """The orchestrator's end."""
        ctx, tool = params.ctx, self.declared
        arguments = dump_json(self._arguments(session, params))
        context = {
            name: value for name, value in DurableRunContext.serialize_run_context(ctx).items() if name in _CARRIED
        }
        # By the time that the function runs, a person has approved it.
        context["tool_call_approved"] |= tool.approval != "none"
        call = ToolCall(id=ctx.tool_call_id or "", tool=tool.name, arguments_json=arguments)
        carried = {CONTEXT: dump_json(as_json(context), sort_keys=True)}
        key = session.key(call.id, self.name)
        [result] = await session.run.tools(key, [call], reason=session.said, vars=carried, for_model=True)
        return self._outcome_in(result)

    def _arguments(self, session: Session, params: ToolsetCallToolParams) -> Any:
        """As the model wrote them, which is the same at each resume, with whatever a hook changed after validation."""
        written, validated = session.arguments.get(params.ctx.tool_call_id or "", ({}, {}))
        now = as_json(params.tool_args)
        changed = {name: value for name, value in now.items() if name not in validated or value != validated[name]}
        # The fields of a function's only parameter are the call's arguments.
        if (only := self.toolset.tools[self.name].function_schema.single_arg_name) and only in changed:
            return changed[only]
        return {name: value for name, value in written.items() if name in now or name not in validated} | changed

    def _outcome_in(self, result: ToolResult) -> Outcome:
        text = result.numbered or result.result
        if result.is_error:
            return (
                {"kind": "model_retry", "message": text.removesuffix(RETRY)} if text.endswith(RETRY) else _failure(text)
            )
        returns = self.toolset.tools[self.name].function_schema.return_schema or {}
        # A result that was cut at its limit is no longer JSON, and stays text.
        with suppress(ValueError):
            if result.result.startswith(WHOLE):
                outcome: Outcome = parse_json(result.result.removeprefix(WHOLE))
                if (remarks := text.removesuffix(result.result)) and outcome["kind"] == "tool_return":
                    outcome = _with_remarks(outcome, remarks)
                return outcome
            if returns.get("type") != "string":
                return {"kind": "tool_content_result", "result": parse_json(text)}
        return {"kind": "tool_return", "result": text}

    async def _serve(self, arguments: dict[str, Any], call: ToolContext) -> object:
        """The tool service's end."""
        # The agent may offer the function only to some, so nobody gets to call it past the agent.
        if CONTEXT not in call.vars:
            raise ToolError(f"{self.declared.name} can be called only by its own agent.")
        context = parse_json(call.vars[CONTEXT]) | {"usage": RunUsage(), "metadata": None}
        caller = replace(call, vars={name: value for name, value in call.vars.items() if name != CONTEXT})
        async with deps_for(self.deps, caller) as deps:
            ctx = DurableRunContext.restore(context, deps=deps, agent=self.agent, engine_spec=self.engine)
            # Runyard keeps the time. To pydantic-ai a timeout is a reason to try again, even for a write.
            definition = replace(self.toolset.tools[self.name].tool_def, timeout=math.inf)
            tool = self.toolset.tool_for_tool_def(definition, ctx=ctx)
            try:
                typed = tool.args_validator.validate_json(dump_json(arguments), context=ctx.validation_context)
            except ValidationError as error:
                raise ToolError(
                    f"Bad arguments: {error.errors(include_url=False, include_context=False)}{RETRY}"
                ) from None
            params = ToolsetCallToolParams(self.name, tool_args=typed, ctx=ctx, tool=tool)
            # A person may have edited the arguments, and the world may have changed while they decided.
            if tool.args_validator_func and (checked := await _perform(self.validate, params))["kind"] != "tool_return":
                return _result_of(checked)
            outcome = await _perform(self.call, params)
        if outcome["kind"] == "validation_error" and self.declared.effect != "read":
            raise OutcomeUnknown(f"{self.declared.name} failed with ValidationError after it had begun.")
        return _result_of(outcome)


async def _perform(operation: Operation, params: ToolsetCallToolParams) -> Outcome:
    with durable_unit_scope():
        outcome = operation.result_codec.dump(await operation.handler(params))
    assert isinstance(outcome, dict)
    return outcome


def _result_of(outcome: Outcome) -> object:
    if outcome["kind"] in ("model_retry", "tool_failed"):
        raise ToolError(outcome["message"] + (RETRY if outcome["kind"] == "model_retry" else ""))
    if outcome["kind"] == "validation_error":
        raise ToolError(dump_json(outcome["errors"]) + RETRY)
    value = outcome.get("result")
    plain = outcome["kind"] == "tool_return" and {name for name in outcome if outcome[name]} <= {"kind", "result"}
    # Text from outside must not pass for an outcome.
    mistakable = value.startswith(WHOLE) if isinstance(value, str) else _is_tool_return(value)
    return value if plain and not mistakable else WHOLE + dump_json(outcome)


def _is_tool_return(value: Any) -> bool:
    return isinstance(value, dict) and value.get("kind") == "tool-return"


def _with_remarks(outcome: Outcome, remarks: str) -> Outcome:
    """The model must hear of what a person changed or noted as they approved."""
    value = outcome["result"]
    told = value | {"return_value": [remarks, value["return_value"]]} if _is_tool_return(value) else [remarks, value]
    return outcome | {"result": told}


def _failure(message: str) -> Outcome:
    return {"kind": "tool_failed", "message": message}

"""Makes the agent, the strategy and the tools that stand for a pydantic-ai agent."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import pydantic_ai
from pydantic_ai import FunctionToolset, UsageLimits
from pydantic_ai.durable_exec import CapabilityOperationId, ToolsetCallToolId, ToolsetValidateToolArgumentsId
from pydantic_ai.exceptions import UnexpectedModelBehavior, UsageLimitExceeded, UserError
from pydantic_ai.messages import ModelRequest

from runyard.ext import Agent, Bundle, ExtensionError, RunContext, RunFailed, Strategy, Tool
from runyard.ext.loop import READ_RESULT
from runyard.ext.pydantic_ai.durability import ROUTER, RunyardDurability
from runyard.ext.pydantic_ai.functions import DepsFactory, Function, deps_for
from runyard.ext.pydantic_ai.messages import from_runyard, user_content
from runyard.ext.pydantic_ai.model import REREADING
from runyard.ext.pydantic_ai.refusals import leaves, output_functions, refusals, undeclared
from runyard.ext.pydantic_ai.session import Session, as_json, current
from runyard.ext.text import dump_json, suggest
from runyard.ext.tools import ApproverName, EffectName
from runyard.v1.agent_pb2 import Limits
from runyard.v1.message_pb2 import ModelSettings


def durable(
    agent: pydantic_ai.Agent[Any, Any],
    *,
    name: str = "",
    effects: Mapping[str, EffectName] | None = None,
    approvals: Mapping[str, ApproverName] | None = None,
    deps: DepsFactory | None = None,
    model: str | Sequence[str] = (),
    tenants: Sequence[str] = ("default",),
    usage_limits: UsageLimits | None = None,
    **fields: Any,
) -> Bundle:
    """Gives what an Extension takes as one of its `agents`. The agent itself goes on working as before.

    :param name: By default the agent's own.
    :param effects: By function. One that is not listed is a write.
    :param approvals: By function. By default nobody approves a read, and the run's owner approves the rest.
    :param deps: Makes the agent's dependencies from a ToolContext, anew for each call of a function.
        It is also called as a run starts or resumes, and may be async or give an async context manager.
    :param model: Runyard's aliases or models, in place of the agent's own. By default, `default`.
    :param tenants: Whom it serves. `*` means all.
    :param usage_limits: `request_limit` becomes `max_steps`. The others are checked after each response.
    :param fields: Any other fields of a `runyard.ext.Agent`, such as `limits` and `context`.
    """
    name, effects, approvals = name or agent.name or "", effects or {}, approvals or {}
    tenants = [tenants] if isinstance(tenants, str) else tenants
    if not name:
        raise ExtensionError("durable() needs a name, since the agent has none")
    problems = list(refusals(agent))
    if deps is None and agent.deps_type not in (type(None), object, Any):
        problems.append("it has a deps_type, so it needs durable(deps=...)")
    if deps is not None and not callable(deps):
        problems.append("deps must be a function that makes them, such as `lambda call: Deps(user=call.user)`")
    _refuse(name, problems)
    adapted = _Adapted(agent, name, deps or (lambda _: None), tenants, usage_limits or UsageLimits(request_limit=None))
    adapted.declare(effects, approvals)

    tools = [function.as_tool() for function in adapted.functions.values()]
    strategy = Strategy(f"{name}.pydantic_ai", adapted.run)
    own = Agent(name=name, strategy=strategy.name, tools=[tool.name for tool in tools])
    own.model.extend([model] if isinstance(model, str) else model)
    own.description = agent.description if isinstance(agent.description, str) else ""
    settings = agent.model_settings if isinstance(agent.model_settings, dict) else {}
    # Runyard counts the requests, so that it starts no write which the model would never hear of.
    own.MergeFrom(
        Agent(model_settings=_model_settings(settings), limits=Limits(max_steps=adapted.limits.request_limit))
    )
    own.MergeFrom(Agent(**fields))
    return Bundle(agent=own, strategy=strategy, tools=tools, tenants=tenants)


def _refuse(name: str, problems: Sequence[str]) -> None:
    if problems:
        raise ExtensionError(f"the agent {name!r} cannot be made durable: {'; '.join(problems)}")


def _model_settings(settings: Mapping[str, Any]) -> ModelSettings:
    return ModelSettings(
        temperature=settings.get("temperature"),
        max_output_tokens=settings.get("max_tokens") or 0,
        effort=effort if isinstance(effort := settings.get("thinking"), str) else "",
    )


class _Adapted:
    def __init__(
        self,
        agent: pydantic_ai.Agent[Any, Any],
        name: str,
        deps: DepsFactory,
        tenants: Sequence[str],
        limits: UsageLimits,
    ) -> None:
        self._name, self._deps, self._tenants, self.limits = name, deps, tenants, limits
        self.functions: dict[tuple[str, str], Function] = {}
        self._toolsets = [toolset for toolset in leaves(agent.toolsets) if isinstance(toolset, FunctionToolset)]
        self._agent = agent
        if (durability := RunyardDurability.from_agent(agent)) is None:
            self._agent, durability = copy.copy(agent), RunyardDurability(name=name)
            self._agent.model = ROUTER
            # pydantic-ai has no public way to give a toolset its id, or an agent a capability, once they are made.
            for index, toolset in enumerate(self._toolsets):
                toolset._id = toolset.id or f"{name} {index}"
            with self._agent.override(capabilities=[*agent.root_capability.capabilities, durability]):
                self._agent._root_capability = self._agent.effective_root_capability
        self._operations = durability.steps.operations

    def declare(self, effects: Mapping[str, EffectName], approvals: Mapping[str, ApproverName]) -> None:
        names = [name for toolset in self._toolsets for name in toolset.tools]
        ids = (each for each in self._operations if isinstance(each, CapabilityOperationId))
        repeatable = [*output_functions(self._agent.output_type), *(f"{i.capability_id}.{i.operation}" for i in ids)]
        problems = list(undeclared(repeatable, effects))
        for option, given, known in [("effects", effects, names + repeatable), ("approvals", approvals, names)]:
            problems += [f"{option} names no function {n!r}{suggest(n, known)}" for n in given if n not in known]
        for given, values in [(effects, get_args(EffectName)), (approvals, get_args(ApproverName))]:
            problems += [f"{value!r} is none of {', '.join(values)}" for value in given.values() if value not in values]
        for toolset in self._toolsets:
            toolset_id = toolset.id or ""
            for name, tool in toolset.tools.items():
                effect = effects.get(name, "write")
                approval = approvals.get(name, "owner" if tool.requires_approval or effect != "read" else "none")
                if tool.requires_approval and approval == "none":
                    problems.append(f"the tool {name!r} has requires_approval, so its approval cannot be none")
                # Prefixes let two toolsets hold the same name.
                place = f"{self._toolsets.index(toolset)}." if names.count(name) > 1 else ""
                declared = Tool(
                    name=f"{self._name}.{place}{name}",
                    description=tool.description or "",
                    input_schema=tool.tool_def.parameters_json_schema,
                    run=NotImplemented,
                    effect=effect,
                    approval=approval,
                    timeout_seconds=tool.timeout or toolset.timeout,
                    tenants=self._tenants,
                )
                call = self._operations[ToolsetCallToolId("function", toolset_id=toolset_id)]
                validate = self._operations[ToolsetValidateToolArgumentsId("function", toolset_id=toolset_id)]
                self.functions[toolset_id, name] = Function(
                    self._agent, RunyardDurability.engine_spec, toolset, name, call, validate, self._deps, declared
                )
        _refuse(self._name, problems)

    async def run(self, run: RunContext) -> str:
        caller = run.caller
        if caller.tenant not in self._tenants and "*" not in self._tenants:
            raise RunFailed("UNKNOWN_STRATEGY", f"the agent {self._name!r} does not serve this tenant")
        *history, opening = await run.context()
        earlier, prompt = [from_runyard(message) for message in history], user_content(opening)
        entered = current.set(Session(run, self.functions, history))
        try:
            async with deps_for(self._deps, caller) as deps:
                # pydantic-ai expects a history to hold the system prompts already.
                if earlier and (system := await self._agent.system_prompt_parts(deps=deps, prompt=prompt)):
                    earlier.insert(0, ModelRequest(system))
                result = await self._agent.run(
                    prompt,
                    message_history=earlier,
                    deps=deps,
                    toolsets=[] if any(name == READ_RESULT for _, name in self.functions) else [REREADING],
                    run_id=caller.run_id,
                    conversation_id=caller.run_id,
                    user_id=caller.user,
                    usage_limits=replace(self.limits, request_limit=None),
                    infer_name=False,
                )
        except UsageLimitExceeded as error:
            raise RunFailed("USAGE_LIMIT", error.message) from error
        except UnexpectedModelBehavior as error:
            raise RunFailed("MODEL_MISBEHAVED", error.message) from error
        except UserError as error:
            raise RunFailed("NOT_DURABLE", error.message) from error
        finally:
            current.reset(entered)
        output = result.output
        return output if isinstance(output, str) else dump_json(as_json(output))

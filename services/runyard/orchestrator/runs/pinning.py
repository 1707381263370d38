"""Checks a request, and pins the agents, tools and limits that its run will use."""

from collections.abc import Mapping, Sequence
from copy import deepcopy

from google.protobuf.duration_pb2 import Duration

from runyard.ext.schemas import compile_schema
from runyard.ext.writes import canonical
from runyard.kit.errors import FailedPrecondition
from runyard.kit.identity import Caller
from runyard.kit.settings import core
from runyard.kit.telemetry import traceparent
from runyard.orchestrator.agents.catalog import Catalog
from runyard.orchestrator.agents.offerings import Offerings
from runyard.orchestrator.runs.requests import check_request, invalid, not_allowed
from runyard.orchestrator.steps.finding import to_pin
from runyard.orchestrator.steps.member import check_input
from runyard.orchestrator.steps.waits import WAITING_TOOLS, caller_tool
from runyard.v1.agent_pb2 import Agent, Limits
from runyard.v1.log_pb2 import RunSpec
from runyard.v1.message_pb2 import ToolDefinition
from runyard.v1.run_pb2 import CreateRunRequest, RunOptions

MAX_TIMEOUT_SECONDS = 365 * 86400
# Runyard or a built-in strategy may offer these beside an agent's own tools.
RESERVED_TOOL_NAMES = (*WAITING_TOOLS, "read_result", "make_plan", "note_finding")


def _seconds(duration: Duration) -> float:
    return duration.seconds + duration.nanos / 1e9


def _limits(agent: Agent, asked: Limits, caller: Caller, defaults: core.Limits) -> Limits:
    limits = Limits(max_steps=defaults.max_steps, max_tool_calls=defaults.max_tool_calls)
    limits.timeout.FromMicroseconds(round(defaults.run_seconds * 1e6))
    for source in (agent.limits, asked):
        for field, value in source.ListFields():
            size = _seconds if field.name == "timeout" else float
            if field.name == "timeout" and not 0 < size(value) <= MAX_TIMEOUT_SECONDS:
                raise invalid("BAD_REQUEST", "options.limits.timeout", "timeout must be above 0 and at most a year")
            allowed = size(getattr(limits, field.name)) if limits.HasField(field.name) else float("inf")  # type: ignore[arg-type]
            if source is asked and size(value) > allowed and not caller.is_admin:
                message = f"{field.name} is {allowed:g} for {agent.name}, and only an admin may raise it"
                raise not_allowed(f"options.limits.{field.name}", message)
            limits.ClearField(field.name)  # type: ignore[arg-type]
            limits.MergeFrom(Limits(**{field.name: value}))
    return limits


def _shape_answer(agent: Agent, options: RunOptions) -> None:
    most = agent.model_settings.max_output_tokens
    if options.HasField("model_settings"):
        agent.model_settings.MergeFrom(options.model_settings)
    if 0 < most < agent.model_settings.max_output_tokens:
        agent.model_settings.max_output_tokens = most
    if schema := options.output_schema_json:
        try:
            compile_schema(schema)
            if agent.output_schema_json and canonical(agent.output_schema_json) != canonical(schema):
                raise ValueError(f"{agent.name} has an output_schema of its own")
        except ValueError as error:
            raise invalid("BAD_REQUEST", "options.output_schema_json", str(error)) from None
        agent.output_schema_json = schema


def _pin_caller_tools(spec: RunSpec, agents: Mapping[str, Agent]) -> None:
    if spec.request.caller_tools and (root := agents[spec.root]).input_schema_json:
        raise invalid("BAD_REQUEST", "caller_tools", f"{root.name} has an input_schema, so it takes no caller_tools")
    taken = {name for agent in agents.values() for name in (agent.name, *agent.tools)} | {*RESERVED_TOOL_NAMES}
    for index, tool in enumerate(spec.request.caller_tools):
        if tool.name in taken:
            raise invalid("BAD_REQUEST", f"caller_tools[{index}].name", f"the name {tool.name!r} is taken")
        taken.add(tool.name)
        try:
            spec.tools.append(caller_tool.definition_of(tool))
        except ValueError as error:
            raise invalid("BAD_REQUEST", f"caller_tools[{index}].input_schema_json", str(error)) from None


class Pinner:
    def __init__(self, catalog: Catalog, offerings: Offerings, defaults: core.Limits) -> None:
        self._catalog, self._offerings, self._defaults = catalog, offerings, defaults

    async def pin(self, caller: Caller, request: CreateRunRequest, precedent: RunSpec | None) -> RunSpec:
        check_request(request, caller, self._defaults)
        options = request.options
        root, agents = await self._pin_agents(caller, request, precedent or RunSpec())
        check_input(agents[root], request.input, self._defaults.json_depth)
        _shape_answer(agents[root], options)
        limits = _limits(agents[root], options.limits, caller, self._defaults)
        spec = RunSpec(root=root, limits=limits, role=caller.role, actor=caller.actor, traceparent=traceparent())
        spec.request.CopyFrom(request)  # One copy, where the constructor makes three.
        await self._pin_tools(caller, spec, agents)
        _pin_caller_tools(spec, agents)
        await self._pin_models(caller, options, list(agents.values()), priced=limits.HasField("max_cost_usd"))
        for reference, agent in agents.items():
            steps = agent.limits.max_steps or self._defaults.max_steps
            agent.limits.max_steps = (
                limits.max_steps if reference == root else min(steps, options.limits.max_steps or steps)
            )
            agent.limits.max_tool_calls = limits.max_tool_calls
            if options.context.collections:
                del agent.context.collections[:]
            agent.context.MergeFrom(options.context)
            if not agent.context.HasField("history_window"):
                agent.context.history_window = self._defaults.history_window
            del agent.examples[:]
            spec.agents[reference].CopyFrom(agent)
        return spec

    async def _pin_agents(
        self, caller: Caller, request: CreateRunRequest, precedent: RunSpec
    ) -> tuple[str, dict[str, Agent]]:
        """A precedent's agents give their versions. With a `root`, they are used just as they are."""
        if precedent.root:
            return precedent.root, {key: deepcopy(agent) for key, agent in precedent.agents.items()}
        versions = {key: agent.version for key, agent in precedent.agents.items()}
        conversation = None if precedent.apart.purpose else request.conversation_id
        return await self._catalog.pin(caller, request.agent, versions, conversation)

    def check_steerable(self, agent: Agent) -> None:
        strategy = self._catalog.strategies.get(agent.strategy)
        if agent.input_schema_json:
            raise FailedPrecondition("NOT_STEERABLE", f"{agent.name} has an input_schema, so it takes no messages")
        if not (strategy and strategy.steerable):
            raise FailedPrecondition("NOT_STEERABLE", f"the strategy {agent.strategy!r} has no loop to take a message")

    async def _pin_tools(self, caller: Caller, spec: RunSpec, agents: dict[str, Agent]) -> None:
        options = spec.request.options
        pinned: dict[str, ToolDefinition] = {}
        chosen = await self._offerings.tools(caller, options.tools) if options.tools and not options.no_tools else ()
        owned: dict[str, dict[str, ToolDefinition]] = {}
        wanted = {tool.name for tool in chosen}
        for reference, agent in agents.items():
            tools = await self._offerings.tools(caller, agent.tools) if agent.tools and not options.no_tools else ()
            owned[reference] = {tool.name: tool for tool in tools if not wanted or tool.name in wanted}
        if extra := {tool.name: tool for tool in chosen if not any(tool.name in own for own in owned.values())}:
            if not caller.is_admin:
                message = f"{agents[spec.root].name} has no tool {next(iter(extra))!r}, and only an admin may add one"
                raise not_allowed("options.tools", message)
            owned[spec.root] |= extra
        for reference, agent in agents.items():
            shown = to_pin(list(owned[reference].values()), agent.tools, self._defaults.offered_tools)
            pinned |= {tool.name: tool for tool in shown}
            agent.tools[:] = dict.fromkeys([*owned[reference], *(tool.name for tool in shown)])
        spec.tools.extend(pinned.values())

    async def _model_names(self, caller: Caller, names: Sequence[str]) -> list[str]:
        return [model.name for model in await self._offerings.models(caller, names)]

    async def _pin_models(self, caller: Caller, options: RunOptions, agents: Sequence[Agent], priced: bool) -> None:
        if options.models:
            owned = [await self._model_names(caller, agent.model) for agent in agents]
            usable, asked = [name for own in owned for name in own], []
            for choice in options.models:
                if choice.endswith("/*"):
                    names = [name for name in usable if name.startswith(choice[:-1])]
                else:
                    unqualified = [name for name in usable if "/" not in choice and name.endswith(f"/{choice}")]
                    names = unqualified or await self._model_names(caller, [choice])
                if not names:
                    raise invalid("UNKNOWN_MODEL", "options.models", f"this agent uses no model of {choice[:-2]!r}")
                if (extra := set(names) - set(usable)) and not caller.is_admin:
                    message = f"this agent does not use {min(extra)!r}, and only an admin may add a model"
                    raise not_allowed("options.models", message)
                asked += names
            for agent, own in zip(agents, owned, strict=True):
                agent.model[:] = [name for name in dict.fromkeys(asked) if caller.is_admin or name in own] or own
        for agent in agents if priced else ():
            for model in await self._offerings.models(caller, agent.model):
                if not model.priced:
                    message = f"{model.name} has no price, so a cost limit cannot hold; set one under `prices`"
                    raise invalid("MODEL_NOT_PRICED", "options.limits.max_cost_usd", message)

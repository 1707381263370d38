"""Checks a request, and pins the agents, tools and limits that its run will use."""

from collections.abc import Mapping, Sequence

from google.protobuf.duration_pb2 import Duration

from runyard.kit.errors import FailedPrecondition, InvalidArgument, PermissionDenied
from runyard.kit.identity import Caller
from runyard.kit.messages import MEDIA_TYPES
from runyard.kit.settings import core
from runyard.kit.telemetry import traceparent
from runyard.orchestrator.agents.catalog import Catalog
from runyard.orchestrator.agents.offerings import Offerings
from runyard.orchestrator.steps.member import check_input
from runyard.orchestrator.steps.waits import WAITING_TOOLS, caller_tool
from runyard.v1.access_pb2 import ROLE_ADMIN, ROLE_SERVICE
from runyard.v1.agent_pb2 import Agent, Limits
from runyard.v1.log_pb2 import RunSpec
from runyard.v1.message_pb2 import ToolDefinition
from runyard.v1.run_pb2 import CreateRunRequest, RunOptions

MAX_TIMEOUT_SECONDS = 365 * 86400
# Runyard or a built-in strategy may offer these beside an agent's own tools.
RESERVED_TOOL_NAMES = (*WAITING_TOOLS, "read_result", "make_plan", "note_finding")


def _invalid(reason: str, field: str, message: str) -> InvalidArgument:
    return InvalidArgument(reason, message, fields={field: message})


def _not_allowed(field: str, message: str) -> PermissionDenied:
    return PermissionDenied("OPTION_NOT_ALLOWED", message, fields={field: message})


def _check_request(request: CreateRunRequest, caller: Caller, limits: core.Limits) -> None:
    for field, text in (("input", request.input), ("options.context.query", request.options.context.query)):
        if len(text.encode()) > limits.input_bytes:
            raise _invalid("INPUT_TOO_LARGE", field, f"{field} is over {limits.input_bytes} bytes (limits.input_bytes)")
    if not request.input.strip() and not request.attachments:
        raise _invalid("BAD_INPUT", "input", "input is empty")
    if sum(len(attachment.data) for attachment in request.attachments) > limits.attachment_bytes:
        message = f"attachments are over {limits.attachment_bytes} bytes in all (limits.attachment_bytes)"
        raise _invalid("INPUT_TOO_LARGE", "attachments", message)
    for index, attachment in enumerate(request.attachments):
        if attachment.media_type not in MEDIA_TYPES or not attachment.data:
            message = f"attachment {attachment.name!r} must have data, and be one of {', '.join(MEDIA_TYPES)}"
            raise _invalid("BAD_ATTACHMENT", f"attachments[{index}]", message)
    if request.attachments and request.options.redact_pii:
        message = "redact_pii cannot see into attachments; send their text instead"
        raise _invalid("ATTACHMENT_NOT_REDACTABLE", "attachments", message)
    if request.vars and caller.role not in (ROLE_SERVICE, ROLE_ADMIN):
        raise _not_allowed("vars", "only a service or admin key may set vars")
    if any(name.startswith("@") for name in request.options.context.collections):
        raise _invalid("BAD_REQUEST", "options.context.collections", "names that start with @ are reserved")


def _seconds(duration: Duration) -> float:
    return duration.seconds + duration.nanos / 1e9


def _limits(agent: Agent, asked: Limits, caller: Caller, defaults: core.Limits) -> Limits:
    limits = Limits(max_steps=defaults.max_steps, max_tool_calls=defaults.max_tool_calls)
    limits.timeout.FromMicroseconds(round(defaults.run_seconds * 1e6))
    for source in (agent.limits, asked):
        for field, value in source.ListFields():
            size = _seconds if field.name == "timeout" else float
            if field.name == "timeout" and not 0 < size(value) <= MAX_TIMEOUT_SECONDS:
                raise _invalid("BAD_REQUEST", "options.limits.timeout", "timeout must be above 0 and at most a year")
            allowed = size(getattr(limits, field.name)) if limits.HasField(field.name) else float("inf")  # type: ignore[arg-type]
            if source is asked and size(value) > allowed and not caller.is_admin:
                message = f"{field.name} is {allowed:g} for {agent.name}, and only an admin may raise it"
                raise _not_allowed(f"options.limits.{field.name}", message)
            limits.ClearField(field.name)  # type: ignore[arg-type]
            limits.MergeFrom(Limits(**{field.name: value}))
    return limits


def _pin_caller_tools(spec: RunSpec, agents: Mapping[str, Agent]) -> None:
    if spec.request.caller_tools and (root := agents[spec.root]).input_schema_json:
        raise _invalid("BAD_REQUEST", "caller_tools", f"{root.name} has an input_schema, so it takes no caller_tools")
    taken = {*(tool.name for tool in spec.tools), *(agent.name for agent in agents.values()), *RESERVED_TOOL_NAMES}
    for index, tool in enumerate(spec.request.caller_tools):
        if tool.name in taken:
            raise _invalid("BAD_REQUEST", f"caller_tools[{index}].name", f"the name {tool.name!r} is taken")
        taken.add(tool.name)
        try:
            spec.tools.append(caller_tool.definition_of(tool))
        except ValueError as error:
            raise _invalid("BAD_REQUEST", f"caller_tools[{index}].input_schema_json", str(error)) from None


class Pinner:
    def __init__(self, catalog: Catalog, offerings: Offerings, defaults: core.Limits) -> None:
        self._catalog, self._offerings, self._defaults = catalog, offerings, defaults

    async def pin(self, caller: Caller, request: CreateRunRequest, used: Mapping[str, Agent]) -> RunSpec:
        """`used` holds the agents of a run that is replayed on the same versions."""
        _check_request(request, caller, self._defaults)
        options = request.options
        root, agents = await self._catalog.pin(
            caller, request.agent, {key: agent.version for key, agent in used.items()}
        )
        check_input(agents[root], request.input, self._defaults.json_depth)
        limits = _limits(agents[root], options.limits, caller, self._defaults)
        spec = RunSpec(
            request=request, root=root, limits=limits, role=caller.role, actor=caller.actor, traceparent=traceparent()
        )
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
        for agent in agents.values():
            tools = await self._offerings.tools(caller, agent.tools) if agent.tools and not options.no_tools else ()
            if chosen:
                tools = [tool for tool in tools if any(tool.name == each.name for each in chosen)]
            pinned |= {tool.name: tool for tool in tools}
            agent.tools[:] = list({tool.name: None for tool in tools})
        if extra := [tool.name for tool in chosen if tool.name not in pinned]:
            if not caller.is_admin:
                raise _not_allowed(
                    "options.tools", f"{agents[spec.root].name} has no tool {extra[0]!r}, and only an admin may add one"
                )
            agents[spec.root].tools.extend(extra)
            pinned |= {tool.name: tool for tool in chosen}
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
                    raise _invalid("UNKNOWN_MODEL", "options.models", f"this agent uses no model of {choice[:-2]!r}")
                if (extra := set(names) - set(usable)) and not caller.is_admin:
                    message = f"this agent does not use {min(extra)!r}, and only an admin may add a model"
                    raise _not_allowed("options.models", message)
                asked += names
            for agent, own in zip(agents, owned, strict=True):
                agent.model[:] = [name for name in dict.fromkeys(asked) if caller.is_admin or name in own] or own
        for agent in agents if priced else ():
            for model in await self._offerings.models(caller, agent.model):
                if not model.priced:
                    message = f"{model.name} has no price, so a cost limit cannot hold; set one under `prices`"
                    raise _invalid("MODEL_NOT_PRICED", "options.limits.max_cost_usd", message)

"""Finds what Runyard cannot make durable in an agent, before any run meets it."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_ai import AbstractToolset, Agent, FunctionToolset, NativeOutput, PromptedOutput, TextOutput, ToolOutput
from pydantic_ai.capabilities import AbstractCapability, ModelFallback
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.toolsets import WrapperToolset

from runyard.ext.pydantic_ai.durability import RunyardDurability


def leaves(toolsets: Sequence[AbstractToolset[Any]]) -> list[AbstractToolset[Any]]:
    found: list[AbstractToolset[Any]] = []
    for toolset in toolsets:
        toolset.apply(found.append)
    return [toolset for toolset in found if not isinstance(toolset, WrapperToolset)]


def output_functions(spec: object) -> Iterator[str]:
    if isinstance(spec, list | tuple):
        for each in spec:
            yield from output_functions(each)
    elif isinstance(spec, NativeOutput | PromptedOutput):
        yield from output_functions(spec.outputs)
    elif isinstance(spec, ToolOutput | TextOutput):
        yield from output_functions(spec.output if isinstance(spec, ToolOutput) else spec.output_function)
    elif inspect.isroutine(spec):
        yield spec.__name__


def _adds_tools(capability: AbstractCapability[Any]) -> bool:
    wrapper = capability.get_wrapper_toolset(FunctionToolset())
    return any(not isinstance(leaf, FunctionToolset) or leaf.tools for leaf in leaves([wrapper] if wrapper else []))


def refusals(agent: Agent[Any, Any]) -> Iterator[str]:
    for toolset in leaves(agent.toolsets):
        if not isinstance(toolset, FunctionToolset):
            yield f"the toolset {toolset.label} has no fixed functions"
            continue
        for name, tool in toolset.tools.items():
            if tool.durable is False:
                yield f"the tool {name!r} has durable=False"
    capabilities: list[AbstractCapability[Any]] = []
    agent.root_capability.apply(capabilities.append)
    for capability in capabilities:
        name = type(capability).__name__
        if isinstance(capability, BaseDurabilityCapability):
            if not isinstance(capability, RunyardDurability):
                yield f"the capability {name} belongs to another durable engine"
        elif isinstance(capability, ModelFallback) or capability.get_model() is not None:
            yield f"the capability {name} chooses models, which the router does (give durable(model=[...]))"
        elif _adds_tools(capability):
            yield f"the capability {name} adds tools that would run outside the ledger"
    for native in agent.root_capability.get_native_tools():
        if not getattr(native, "optional", False):
            yield f"the native tool {type(native).__name__} runs at the provider, outside the ledger"
    if callable(agent.model_settings):
        yield "model_settings is a function, and a run's settings are fixed as it starts"


def undeclared(repeatable: Sequence[str], effects: Mapping[str, str]) -> Iterator[str]:
    """`repeatable` names code that runs outside the tool service, and so runs again if a crash cuts it short."""
    for name in repeatable:
        if effects.get(name, "write") == "write":
            yield f"{name!r} may run again after a crash (if that is harmless, say effects={{{name!r}: 'read'}})"

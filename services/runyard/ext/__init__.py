"""What a package needs to add tools, strategies, providers, sources, agents and triggers."""

from runyard.ext.extension import Bundle, Extension, ExtensionError, collect
from runyard.ext.loading import installed
from runyard.ext.providers import Endpoint, Fault, ModelCall, ModelClient, Provider, ProviderError
from runyard.ext.sources import Source, SourceDocument
from runyard.ext.strategies import MemberFailed, Problems, Reply, RunContext, RunFailed, Strategy, strategy
from runyard.ext.tools import OutcomeUnknown, Tool, ToolContext, ToolError, ToolOutput, tool
from runyard.v1.agent_pb2 import Agent, Schedule, Trigger, Webhook

__all__ = [
    "Agent",
    "Bundle",
    "Endpoint",
    "Extension",
    "ExtensionError",
    "Fault",
    "MemberFailed",
    "ModelCall",
    "ModelClient",
    "OutcomeUnknown",
    "Problems",
    "Provider",
    "ProviderError",
    "Reply",
    "RunContext",
    "RunFailed",
    "Schedule",
    "Source",
    "SourceDocument",
    "Strategy",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolOutput",
    "Trigger",
    "Webhook",
    "collect",
    "installed",
    "strategy",
    "tool",
]

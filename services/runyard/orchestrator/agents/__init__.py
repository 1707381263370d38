"""Agents as versioned software, and the triggers that start them."""

from runyard.orchestrator.agents.catalog import Catalog
from runyard.orchestrator.agents.servicer import AgentServicer
from runyard.orchestrator.agents.triggers import erase_user_triggers

__all__ = ["AgentServicer", "Catalog", "erase_user_triggers"]

"""Agents as versioned software, and the triggers that start them."""

from runyard.orchestrator.agents.catalog import Catalog

__all__ = ["Catalog"]

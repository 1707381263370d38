"""Agents as versioned software."""

"""Runs a pydantic-ai agent, unchanged, as a Runyard agent. It needs the extra `runyard[pydantic-ai]`."""

import importlib.util

if importlib.util.find_spec("pydantic_ai") is None:
    raise ModuleNotFoundError("this needs pydantic-ai: pip install 'runyard[pydantic-ai]'", name="pydantic_ai")

from runyard.ext.pydantic_ai.adapter import durable

__all__ = ["durable"]

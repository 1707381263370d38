"""Chat models on this machine's CPU, by hub name or path, through llama.cpp."""

from runyard.ext import Endpoint, ModelClient, Provider


def _connect(endpoint: Endpoint) -> ModelClient:
    from runyard.router.providers.local.client import LocalClient

    return LocalClient(endpoint)


# A chat template explains its format for calls in a few hundred tokens.
LOCAL = Provider("local", _connect, free=True, context_window=8192, tool_preamble_tokens=400)

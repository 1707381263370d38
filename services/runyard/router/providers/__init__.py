"""The built-in adapters. A module that imports an SDK is loaded on first use."""

from collections.abc import Callable
from importlib import import_module

from runyard.ext import Endpoint, ModelClient, Provider
from runyard.router.providers.local import LOCAL


def _client(module: str, name: str) -> Callable[[Endpoint], ModelClient]:
    return lambda endpoint: getattr(import_module(f"{__name__}.{module}"), name)(endpoint)


BUILT_IN = (
    Provider("openai-chat", _client("openai", "ChatClient"), attachments=True),
    Provider("openai-responses", _client("openai", "ResponsesClient"), attachments=True),
    Provider(
        "anthropic",
        _client("anthropic", "AnthropicClient"),
        attachments=True,
        tool_preamble_tokens=700,
        plain_argument_names=True,
    ),
    Provider(
        "bedrock",
        _client("anthropic", "BedrockClient"),
        attachments=True,
        tool_preamble_tokens=700,
        plain_argument_names=True,
    ),
    LOCAL,
)

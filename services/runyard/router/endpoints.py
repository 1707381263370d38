"""Which providers exist: those in the configuration, and those whose key is in the environment."""

import hashlib
import os
from dataclasses import dataclass

from runyard.ext import Endpoint
from runyard.kit.errors import StartupError
from runyard.kit.settings.router import ProviderSettings, RouterSettings

LOCAL_MODEL = "ibm-granite/granite-4.0-350m"


@dataclass(frozen=True)
class Vendor:
    api: str
    default_model: str
    # None where the SDK knows it.
    base_url: str | None = None


# NAME_API_KEY sets each up, and NAME_BASE_URL moves it. With several keys, `default` fails over in this order.
VENDORS = {
    "openai": Vendor("openai-responses", "gpt-6.2-sol"),
    "anthropic": Vendor("anthropic", "claude-sonnet-5-6"),
    "groq": Vendor("openai-chat", "openai/gpt-oss-120b", "https://api.groq.com/openai/v1"),
    "openrouter": Vendor("openai-chat", "anthropic/claude-sonnet-5.6", "https://openrouter.ai/api/v1"),
}
VENDOR_OF_API = {"openai-chat": "openai", "openai-responses": "openai", "anthropic": "anthropic"}


def _variable(vendor: str, suffix: str) -> str | None:
    name = f"{vendor.upper()}_{suffix}"
    value = os.environ.get(name, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise StartupError(f"{name} must be one line of ASCII")
    return value or None


def endpoints(settings: RouterSettings) -> dict[str, Endpoint]:
    from_keys = {name: ProviderSettings() for name in VENDORS if _variable(name, "API_KEY")}
    return {name: _endpoint(name, entry) for name, entry in (from_keys | settings.providers).items()}


def account_of(endpoint: Endpoint) -> str:
    """Too short a digest to give a key away."""
    facts = endpoint.api, endpoint.base_url, endpoint.api_key, sorted(endpoint.headers.items()), endpoint.region
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:6]


def _endpoint(name: str, entry: ProviderSettings) -> Endpoint:
    api = entry.api or (VENDORS[name].api if name in VENDORS else name)
    base_url = str(entry.base_url) if entry.base_url else None
    api_key = entry.api_key.get_secret_value() if entry.api_key else None
    vendor = name if name in VENDORS else VENDOR_OF_API.get(api)
    if vendor and not base_url:
        api_key = api_key or _variable(vendor, "API_KEY")
        if not api_key:
            raise StartupError(f"providers.{name} needs an api_key, a base_url, or {vendor.upper()}_API_KEY to be set")
        if VENDORS[vendor].base_url:
            base_url = _variable(vendor, "BASE_URL") or VENDORS[vendor].base_url
    headers = {header: value.get_secret_value() for header, value in entry.headers.items()}
    plain = entry.model_dump(include={"region", "timeout_seconds", "accept_unfinished_streams", "options"})
    return Endpoint(name, api, base_url, api_key, headers, **plain)

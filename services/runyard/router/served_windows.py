"""The context windows that servers really give their models, which can be far less than a model was trained for."""

import logging
import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from cachetools import LRUCache, TTLCache

from runyard.ext import Endpoint

log = logging.getLogger(__name__)

OLLAMA_PORT = 11434
# What Ollama gives a model by default, on all but large GPUs.
OLLAMA_DEFAULT_WINDOW = 4096
ASK_SECONDS = 3
# Ollama may be restarted with another window.
FRESH_SECONDS = 60
# A window that a refusal named is forgotten, since nothing would ever say that it has grown.
STATED_SECONDS = 3600


class ServedWindows:
    """Other servers refuse a prompt that is too long. Ollama cuts it without a word, so it has to be asked."""

    def __init__(self) -> None:
        self._ollama_endpoints: set[str] = set()
        self._of_ollama: LRUCache[tuple[str, str], int] = LRUCache(1024)
        self._asked: TTLCache[tuple[str, str, bool], bool] = TTLCache(1024, FRESH_SECONDS)
        self._stated: TTLCache[tuple[str, str], int] = TTLCache(1024, STATED_SECONDS)

    def note_ollama(self, endpoint: Endpoint) -> None:
        self._ollama_endpoints.add(endpoint.name)

    def note_window(self, endpoint: Endpoint, model: str, window: int) -> None:
        self._stated[endpoint.name, model] = window

    async def window(self, endpoint: Endpoint, model: str, *, load: bool) -> int | None:
        """Ollama knows a model's window only once it is loaded. Pass `load` if it is about to be called anyway."""
        key = endpoint.name, model
        if not self._is_ollama(endpoint):
            return self._stated.get(key)
        if (*key, load) not in self._asked:
            if window := await _ask_ollama(endpoint, model, load):
                self._of_ollama[key] = window
            self._asked[*key, load] = True
        return self._of_ollama.get(key)

    async def aclose(self) -> None:
        """It holds nothing open, but is kept through a reload like a part that does."""

    def _is_ollama(self, endpoint: Endpoint) -> bool:
        if not endpoint.base_url:
            return False
        address = urlsplit(endpoint.base_url)
        named = "ollama" in f"{endpoint.name} {address.hostname}".lower()
        return named or address.port == OLLAMA_PORT or endpoint.name in self._ollama_endpoints


async def _ask_ollama(endpoint: Endpoint, model: str, load: bool) -> int | None:
    import httpx2

    root = str(endpoint.base_url).rstrip("/").removesuffix("/v1")
    headers = ({"authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}) | dict(endpoint.headers)

    async def ask(path: str, body: Any = None, seconds: float = ASK_SECONDS) -> Any:
        with suppress(httpx2.HTTPError, ValueError):
            reply = await http.request("POST" if body else "GET", f"{root}/api/{path}", json=body, timeout=seconds)
            return reply.raise_for_status().json()
        return {}

    async def running() -> Any:
        names = (model.lower(), f"{model.lower()}:latest")
        entries = (await ask("ps")).get("models") or ()
        return next((entry for entry in entries if str(entry.get("model") or entry["name"]).lower() in names), {})

    async with httpx2.AsyncClient(headers=headers) as http:
        try:
            entry = await running()
            # A request with no prompt only loads the model.
            if (
                not entry
                and load
                and await ask("generate", {"model": model, "stream": False}, endpoint.timeout_seconds)
            ):
                entry = await running()
            if window := entry.get("context_length"):
                return max(int(window), 1)
            if stated := re.search(r"num_ctx\s+(\d+)", (await ask("show", {"model": model})).get("parameters") or ""):
                return int(stated[1])
            return OLLAMA_DEFAULT_WINDOW if entry else None
        except (AttributeError, LookupError, TypeError, ValueError):
            log.warning("a server that was taken for Ollama did not answer as one", extra={"provider": endpoint.name})
            return None

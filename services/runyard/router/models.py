"""Resolves aliases to models, and holds each provider's client."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from cachetools import TTLCache

from runyard.ext import Endpoint, Extension, ModelClient, Provider, collect
from runyard.ext.text import suggest
from runyard.kit.errors import InvalidArgument, StartupError
from runyard.kit.identity import DEFAULT_TENANT, Caller
from runyard.kit.node import Lifecycle
from runyard.kit.reloading import Generation
from runyard.kit.settings.router import ModelLimits, RouterSettings
from runyard.router.connections import Connection
from runyard.router.endpoints import LOCAL_MODEL, VENDORS, account_of, endpoints
from runyard.router.prices import FREE, Tariff, look_up
from runyard.router.providers import BUILT_IN
from runyard.router.served_windows import ServedWindows

# Some prices change with the date or the hour.
PRICE_SECONDS = 600
# Kept free in the window for an answer whose length nobody has capped.
ANSWER_ROOM_TOKENS = 4096


@dataclass(frozen=True)
class Model:
    # `provider/model`.
    name: str
    id: str
    endpoint: Endpoint
    provider: Provider
    tariff: Tariff | None
    limits: ModelLimits
    # None if nobody has stated it.
    known_window: int | None
    # For metrics, where a name that a caller made up must not appear.
    label: str
    # Changes with the endpoint's address and key.
    account: str

    @property
    def window(self) -> int:
        return self.known_window or self.provider.context_window

    def output_reserve(self, max_output_tokens: int = 0) -> int:
        """How much of the window is kept from the input."""
        return min(max_output_tokens or ANSWER_ROOM_TOKENS, self.window // 4)


class Models:
    def __init__(
        self, settings: RouterSettings, extensions: Sequence[Extension], lifecycle: Lifecycle, generation: Generation
    ) -> None:
        self._settings = settings
        with_built_in = [Extension("runyard", providers=BUILT_IN), *extensions]
        self._providers = collect("provider", with_built_in, lambda extension: extension.providers)
        self._configured = endpoints(settings)
        implicit = ["local", *(provider.name for extension in extensions for provider in extension.providers)]
        self._endpoints = {name: Endpoint(name, name) for name in implicit} | self._configured
        for name, endpoint in self._endpoints.items():
            if endpoint.api not in self._providers:
                raise StartupError(f"providers.{name}.api must be one of {', '.join(self._providers)}")
        self._lists = self._default_alias() | settings.models
        try:
            self.aliases = {alias: list(dict.fromkeys(self._expand([alias]))) for alias in self._lists}
        except InvalidArgument as error:
            raise StartupError(f"models: {error.message}") from None
        self._listed = {name for names in self.aliases.values() for name in names}
        self._models: TTLCache[str, Model] = TTLCache(1024, PRICE_SECONDS)
        self.served_windows = generation.part(self._endpoints, ServedWindows)
        self._connections: dict[str, Connection] = {}
        # A local model is a process with a fixed window, so each has a connection of its own, to keep or to close.
        for name in {*self._endpoints, *self._listed, *settings.model_limits, f"local/{LOCAL_MODEL}"}:
            used = self._endpoints.get(name.partition("/")[0])
            if used and (name == used.name or used.api == "local"):
                window = settings.model_limits.get(name, ModelLimits()).context_window
                connect = partial(Connection, self._providers[used.api], used, lifecycle)
                self._connections[name] = generation.part((name, used, window), connect)

    def _default_alias(self) -> dict[str, list[str]]:
        names = [f"{name}/{VENDORS[name].default_model}" for name in self._configured if name in VENDORS]
        if not names and self._configured.keys() <= {"local"}:
            names = [f"local/{LOCAL_MODEL}"]
        return {"default": names} if names else {}

    def _expand(self, names: Sequence[str], within: tuple[str, ...] = ()) -> Iterator[str]:
        for name in names:
            provider, _, model = name.partition("/")
            if name in self._lists and name not in within:
                yield from self._expand(self._lists[name], (*within, name))
            elif model and provider in self._endpoints:
                yield name
            else:
                raise InvalidArgument("UNKNOWN_MODEL", f"unknown model {name!r}: {self._why_unknown(name)}")

    def _why_unknown(self, name: str) -> str:
        provider, _, model = name.partition("/")
        if name in self._lists:
            return "this alias names itself"
        if name == "default":
            return "set `models.default` to a list of `provider/model`"
        if not model:
            return f"it is neither an alias nor `provider/model`{suggest(name, self._lists)}"
        if provider in VENDORS:
            return f"set {provider.upper()}_API_KEY, or `providers.{provider}`"
        return f"no provider is named {provider!r}{suggest(provider, self._endpoints)}"

    async def resolve(self, names: Sequence[str], caller: Caller) -> list[Model]:
        models = []
        for name in dict.fromkeys(self._expand(names)):
            # Such a name starts a download or opens a folder, which is for the operator to ask.
            if name.startswith("local/") and not (_is_operator(caller) or self._offers_local(name)):
                raise InvalidArgument("UNKNOWN_MODEL", f"unknown model {name!r}: list a local model under `models`")
            if (model := self._models.get(name)) is None:
                model = self._models[name] = await self._describe(name)
            models.append(model)
        return models

    def _offers_local(self, name: str) -> bool:
        return name in self._listed or name == f"local/{LOCAL_MODEL}"

    async def _describe(self, name: str) -> Model:
        provider_name, _, model = name.partition("/")
        endpoint = self._endpoints[provider_name]
        provider, price = self._providers[endpoint.api], self._settings.prices.get(name)
        tariff, window = (FREE if provider.free else None), None
        # A model with its own price at its own address is not one that genai-prices would know.
        if not provider.free and not (price and endpoint.base_url):
            seller = "aws" if endpoint.api == "bedrock" else provider_name
            tariff, window = await asyncio.to_thread(look_up, model, seller, endpoint.base_url)
        limits = self._settings.model_limits.get(name) or ModelLimits()
        label = name if price or name in self._listed else f"{provider_name}/other"
        tariff = Tariff({0: price}) if price else tariff
        window = limits.context_window or window
        return Model(name, model, endpoint, provider, tariff, limits, window, label, account_of(endpoint))

    async def as_served(self, model: Model, *, load: bool = False) -> Model:
        """The model with the window that its server gives it, if that is known and no larger than a configured one."""
        window = await self.served_windows.window(model.endpoint, model.id, load=load)
        return replace(model, known_window=min(window, model.limits.context_window or window)) if window else model

    async def client(self, model: Model) -> ModelClient:
        return await (self._connections.get(model.name) or self._connections[model.endpoint.name]).client()


def _is_operator(caller: Caller) -> bool:
    return caller.is_admin and caller.tenant == DEFAULT_TENANT

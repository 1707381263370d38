"""How providers and aliases come to exist, and what the router reports."""

import json
import os
import subprocess
import sys

import httpx2
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from runyard.ext import Extension, Fault, Provider, ProviderError
from runyard.kit.errors import StartupError
from runyard.kit.telemetry import Telemetry, Tracer
from runyard.v1.router_pb2 import Completion
from tests.router.apis import APIS
from tests.router.calls import assistant, generate, statuses, user
from tests.support.mesh import refused
from tests.support.provider import Turn


@pytest.fixture(autouse=True)
def no_vendor_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "GROQ_", "OPENROUTER_", "AWS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.mark.parametrize(
    ("vendor", "path"),
    [("OPENAI", "responses"), ("ANTHROPIC", "messages"), ("GROQ", "completions"), ("OPENROUTER", "completions")],
)
async def test_a_key_alone_sets_up_a_priced_default_model(start_mesh, rig, monkeypatch, vendor, path):
    server = rig[1]
    monkeypatch.setenv(f"{vendor}_API_KEY", "from-the-environment\n")
    monkeypatch.setenv(f"{vendor}_BASE_URL", server.url)
    mesh = await start_mesh("router")

    completion = (await generate(mesh)).completion

    assert completion.model.startswith(f"{vendor.lower()}/")
    assert completion.usage.cost_usd > 0
    assert server.received[0].path.endswith(path)
    assert server.received[0].headers["authorization"] == "Bearer from-the-environment"


async def test_the_environment_never_reaches_a_configured_address(start_mesh, rig, monkeypatch):
    server = rig[1]
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "leak")
    for name in ("ANTHROPIC_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "leak")
    for vendor in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", "X-Gateway: leak\nAuthorization: Bearer leak")
        monkeypatch.setenv(f"{vendor}_BASE_URL", server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDTEST")
    entry = {"base_url": server.url, "headers": {"X-Team": "blue"}, "region": "eu-west-1", "options": {"seed": 1}}
    providers = {api: {"api": api, **entry} for api in (*APIS, "bedrock")}
    mesh = await start_mesh("router", providers=providers)

    for api in providers:
        assert (await generate(mesh, f"{api}/m")).text == "ok"
        assert "leak" not in json.dumps(server.received[-1].headers)
        assert (server.received[-1].headers["x-team"], server.last["seed"]) == ("blue", 1)
    assert server.received[-1].headers["authorization"].startswith("AWS4-HMAC-SHA256 Credential=AKIDTEST/")


async def test_with_no_provider_the_default_is_the_free_local_model(start_mesh):
    mesh = await start_mesh("router")
    (model,) = await statuses(mesh)
    assert (model.name, model.api, model.priced) == ("local/ibm-granite/granite-4.0-350m", "local", True)
    with refused("INVALID_ARGUMENT", "list a local model under `models`"):
        await statuses(mesh.peer("ann"), "local//etc")


def test_the_router_loads_no_sdk_until_it_is_called():
    heavy = "{'openai', 'anthropic', 'genai_prices', 'aiohttp', 'xllamacpp', 'numpy'}"
    code = f"import sys, runyard.router.service; print(*sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


async def test_aliases_nest_and_unknown_names_say_what_is_wrong(start_mesh, provider):
    mesh = await start_mesh("router", **provider.settings | {"models": {"fast": "mock/a", "all": ["fast", "mock/b/c"]}})
    listed = [(model.name, model.aliases, model.priced) for model in await statuses(mesh, "all", "mock/a")]
    assert listed == [("mock/a", ["fast", "all"], False), ("mock/b/c", ["all"], False)]
    for name, hint in {
        "fsat": "'fast'",
        "mok/a": "'mock'",
        "groq/a": "GROQ_API_KEY",
        "default": "models.default",
    }.items():
        with refused("INVALID_ARGUMENT", "UNKNOWN_MODEL", hint):
            await statuses(mesh, name)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"providers": {"acme": {"api": "opnai"}}}, "providers.acme.api must be one of openai-chat"),
        ({"providers": {"acme": {"api": "anthropic"}}}, "ANTHROPIC_API_KEY"),
        ({"models": {"default": ["acme/big"]}}, "no provider is named 'acme'"),
        ({"models": {"a": ["b"], "b": ["a"]}}, "names itself"),
    ],
)
async def test_a_wrong_configuration_stops_the_start(start_mesh, settings, words):
    with pytest.raises(StartupError, match=words):
        await start_mesh("router", **settings)


class Moody:
    def __init__(self, endpoint):
        self.greeting = endpoint.options.get("greeting", "hello")

    async def generate(self, call):
        if call.model == "busy":
            raise ProviderError(Fault.RATE_LIMITED, "busy")
        if call.model == "buggy":
            raise KeyError("a private detail")
        call.write(self.greeting)
        return Completion(message=assistant(self.greeting))

    async def close(self):
        pass


async def test_an_extensions_provider_gets_failover_and_estimates(start_mesh):
    extensions = [Extension("moods", providers=[Provider("moody", Moody)])]
    providers = {"nordic": {"api": "moody", "options": {"greeting": "hei"}}}
    mesh = await start_mesh("router", extensions=extensions, providers=providers)

    outcome = await generate(mesh, "moody/busy", "moody/buggy", "nordic/m")

    assert (outcome.text, len(outcome.tried), outcome.completion.usage.estimated) == ("hei", 3, True)
    assert "private" not in str(outcome.events)


async def test_pii_is_redacted_anew_for_each_attempt(start_mesh, provider):
    mesh = await start_mesh("router", **provider.settings)
    provider.script = [Turn("Ask bob@exam", sever=True), Turn(["Ask bob@exam", "ple.com", " today"])]

    outcome = await generate(mesh, "mock/a", "mock/b", redact_pii=True, messages=[user("I am ann@example.com")])

    assert "ann@" not in str(provider.requests)
    assert "bob" not in str(outcome.events)
    last_attempt = outcome.events[outcome.kinds.index("attempt_failed") :]
    assert "".join(event.text for event in last_attempt) == outcome.text
    assert outcome.text.endswith(" today")


async def test_spans_and_metrics(start_mesh, provider, monkeypatch):
    spans, tracers = InMemorySpanExporter(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(Telemetry, "tracer", lambda *_: Tracer(tracers.get_tracer("test")))
    mesh = await start_mesh("router", **provider.settings)
    provider.script = [Turn("private", status=503), "private"]

    await generate(mesh, "mock/made-up", "default", messages=[user("private")])

    failed, answered = (span for span in spans.get_finished_spans() if span.name.startswith("chat"))
    assert failed.attributes["error.type"] == "PROVIDER_UNAVAILABLE"
    assert (answered.name, answered.attributes["gen_ai.usage.input_tokens"]) == ("chat model", 10)
    assert answered.parent is not None
    assert "private" not in failed.to_json() + answered.to_json()
    async with httpx2.AsyncClient() as client:
        lines = (await client.get(f"{mesh.http}/metrics")).text.splitlines()

    def value(*words):
        (line,) = (line for line in lines if all(word in line for word in words) and line[0] != "#")
        return float(line.split()[-1])

    assert value("runyard_model_tokens_total", 'kind="output"', "mock/model") == 5
    assert value("runyard_model_cost_usd_total", "mock/model") == pytest.approx(70e-6)
    assert value("runyard_model_time_to_first_token_seconds_count") == 1
    assert value("runyard_model_breaker_open", "mock/other") == 1

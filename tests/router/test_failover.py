"""Failover, rests and retries."""

import asyncio
import time

import pytest

from runyard.kit.errors import Outage
from runyard.router import failover
from tests.router import apis
from tests.router.apis import Replayer, failure, messages, sse
from tests.router.calls import generate, statuses
from tests.support.provider import Turn
from tests.support.servers import free_port


@pytest.fixture(autouse=True)
def quick_backoff(monkeypatch):
    monkeypatch.setattr(failover, "FIRST_BACKOFF_SECONDS", 0.001)


@pytest.fixture
async def server():
    async with Replayer() as replayer:
        yield replayer


@pytest.mark.parametrize(
    ("api", "reply", "reason", "seconds", "whole_provider"),
    [
        ("openai-chat", failure(429), "PROVIDER_RATE_LIMITED", 60, False),
        ("openai-chat", failure(429, headers={"retry-after": "200"}), "PROVIDER_RATE_LIMITED", 200, False),
        ("anthropic", failure(429, headers={"retry-after-ms": "90000"}), "PROVIDER_RATE_LIMITED", 90, False),
        ("anthropic", failure(429, headers={"retry-after": "soon"}), "PROVIDER_RATE_LIMITED", 60, False),
        ("anthropic", failure(529), "PROVIDER_UNAVAILABLE", 30, False),
        ("openai-responses", failure(404), "MODEL_NOT_FOUND", 600, False),
        ("openai-responses", failure(401), "PROVIDER_KEY_REJECTED", 300, True),
        ("openai-chat", failure(429, type="insufficient_quota"), "PROVIDER_OUT_OF_CREDIT", 300, True),
        ("anthropic", failure(400, "Your credit balance is too low"), "PROVIDER_OUT_OF_CREDIT", 300, True),
        ("anthropic", failure(429, error_code="enforced_spend_limit_reached"), "PROVIDER_OUT_OF_CREDIT", 300, True),
        ("openai-chat", failure(400), "MODEL_REJECTED_REQUEST", 0, False),
        ("openai-chat", failure(403, "this model requires moderation"), "MODEL_REJECTED_REQUEST", 0, False),
    ],
)
async def test_a_failure_rests_what_it_should(start_mesh, server, api, reply, reason, seconds, whole_provider):
    mesh = await start_mesh("router", providers=server.providers, models={"default": [f"{api}/a", "bedrock/b"]})
    server.replies, before = [reply], time.time()

    outcome = await generate(mesh)

    assert (outcome.tried, outcome.completion.model) == ([f"{api}/a", "bedrock/b"], "bedrock/b")
    assert outcome.of("attempt_failed")[0].error.reason == reason
    assert outcome.of("attempt_failed")[0].usage.input_tokens == 0
    failed, sibling = await statuses(mesh, f"{api}/a", f"{api}/sibling")
    assert bool(sibling.resting_reason) == whole_provider
    if seconds:
        assert before - 1 <= failed.resting_until.seconds - seconds <= time.time()
    assert (await generate(mesh)).tried == (["bedrock/b"] if seconds else [f"{api}/a"])


async def test_an_error_inside_a_stream_fails_over_and_voids_the_text(start_mesh, server):
    mesh = await start_mesh("router", providers=server.providers)
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    server.replies = [sse(*messages(apis.text_block("half an answer"))[:3], overloaded)]

    outcome = await generate(mesh, "anthropic/a", "openai-chat/b")

    assert outcome.kinds == ["attempt_started", "text", "attempt_failed", "attempt_started", "text", "completion"]
    usage = outcome.of("attempt_failed")[0].usage
    assert (usage.input_tokens, usage.output_tokens, usage.estimated, outcome.text) == (10, 5, True, "ok")


async def test_a_refused_connection_a_severed_stream_and_a_stall_each_fail_over(start_mesh, provider):
    settings = provider.settings
    settings["providers"]["hasty"] = settings["providers"]["mock"] | {"timeout_seconds": 0.2}
    settings["providers"]["gone"] = {"api": "anthropic", "base_url": f"http://127.0.0.1:{free_port()}"}
    mesh = await start_mesh("router", **settings)
    turns = {"severs": Turn("x", sever=True), "stalls": Turn("x", hold=asyncio.Event()), "model": "ok"}
    provider.script = lambda body: turns[body["model"]]

    outcome = await generate(mesh, "gone/m", "mock/severs", "hasty/stalls", "default")

    assert [failed.error.reason for failed in outcome.of("attempt_failed")] == ["PROVIDER_UNAVAILABLE"] * 3
    assert not any("adapter" in failed.error.message for failed in outcome.of("attempt_failed"))
    assert outcome.text == "ok"


async def test_a_lone_model_is_retried_and_its_recovery_ends_its_rest(start_mesh, provider):
    mesh = await start_mesh("router", **provider.settings)
    provider.script = [Turn(status=500), Turn(status=429), Turn("x", sever=True), "ok"]

    assert (await generate(mesh)).text == "ok"
    assert not (await statuses(mesh))[0].resting_reason


async def test_retries_are_bounded_and_the_error_is_no_outage(start_mesh, provider):
    mesh = await start_mesh("router", **provider.settings, model_retries=3)
    provider.script = lambda body: Turn("melting", status=503)

    outcome = await generate(mesh, "mock/a", "mock/b")

    assert outcome.tried == ["mock/a", "mock/b", "mock/a", "mock/b", "mock/a"]
    assert (outcome.error.code.name, isinstance(outcome.error, Outage)) == ("UNAVAILABLE", False)
    assert outcome.error.message == "mock/a failed: melting (HTTP 503); mock/b failed: melting (HTTP 503)"


async def test_a_short_retry_after_is_waited_out_and_a_long_one_is_passed_on(start_mesh, server):
    mesh = await start_mesh("router", providers=server.providers)
    await generate(mesh, "openai-chat/m")
    server.replies, before = [failure(429, headers={"retry-after": "0.3"})], time.monotonic()
    assert (await generate(mesh, "openai-chat/m")).text == "ok"
    assert time.monotonic() - before > 0.25

    server.replies = [failure(429, headers={"retry-after": "900"})]
    first, second = [await generate(mesh, "openai-chat/m") for _ in range(2)]
    assert (len(first.tried), second.tried) == (1, [])
    assert 800 < second.error.retry_after <= first.error.retry_after == 900


@pytest.mark.parametrize("status", [400, 401])
async def test_a_key_is_never_echoed_and_a_refusal_is_not_retried(start_mesh, server, status, caplog):
    mesh = await start_mesh("router", providers=server.providers)
    server.replies = [failure(status, "bad: sk-test-secret")]

    outcome = await generate(mesh, "openai-chat/m")

    assert len(outcome.tried) == 1
    assert "sk-test" not in f"{outcome.error.message} {outcome.events} {caplog.text}"
    assert ("key was rejected" in outcome.error.message) == (status == 401)


async def test_replicas_share_a_rest(start_mesh, provider, cluster):
    auth = {"admin_key": "k" * 32, "mesh_secret": "s" * 32}
    first, second = [await start_mesh("router", **provider.settings, **cluster, auth=auth) for _ in range(2)]
    provider.script = [Turn(status=500), "ok", "ok"]

    assert (await generate(first, "mock/a", "mock/b")).tried == ["mock/a", "mock/b"]
    assert (await generate(second, "mock/a", "mock/b")).tried == ["mock/b"]

"""Failover, rests and retries."""

import asyncio
import time

import pytest

from runyard.kit.errors import Outage
from runyard.router import breakers, failover, silence
from tests.router import apis
from tests.router.apis import Replayer, failure, messages, sse
from tests.router.calls import generate, statuses, user
from tests.support.mesh import eventually
from tests.support.provider import HttpServer, Turn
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
        ("openai-chat", failure(429, headers={"retry-after": "20"}), "PROVIDER_RATE_LIMITED", 20, False),
        ("anthropic", failure(429, headers={"retry-after-ms": "9000"}), "PROVIDER_RATE_LIMITED", 9, False),
        ("anthropic", failure(429, headers={"retry-after": "3600"}), "PROVIDER_RATE_LIMITED", 60, False),
        ("openai-chat", failure(503, headers={"retry-after": "45"}), "PROVIDER_UNAVAILABLE", 45, False),
        ("openai-chat", failure(500), "PROVIDER_UNAVAILABLE", 0, False),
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


@pytest.mark.parametrize("status", [429, 503])
async def test_a_retry_after_is_waited_out_or_passed_on(start_mesh, server, status):
    mesh = await start_mesh("router", providers=server.providers)
    await generate(mesh, "openai-chat/m")
    server.replies, before = [failure(status, headers={"retry-after": "0.3"})], time.monotonic()
    assert (await generate(mesh, "openai-chat/m")).text == "ok"
    assert time.monotonic() - before > 0.25

    server.replies = [failure(status, "quoting a secret", headers={"retry-after": "50"})]
    first = await generate(mesh, "openai-chat/m", call_id="a")
    second = await generate(mesh.peer("other", "service"), "openai-chat/m", call_id="b")
    assert (len(first.tried), second.tried, second.error.reason) == (1, [], first.error.reason)
    assert 30 < second.error.retry_after < 51
    assert first.error.retry_after == 50
    assert ("secret" in first.error.message, "secret" in second.error.message) == (True, False)


async def test_a_probe_ends_the_rest_that_a_retry_after_of_an_hour_began(start_mesh, server, monkeypatch):
    monkeypatch.setattr(breakers, "DOUBTING_PAUSE_SECONDS", 0.2)
    mesh = await start_mesh("router", providers=server.providers)
    server.replies = [failure(429, headers={"retry-after": "3600"})]

    await asyncio.sleep((await generate(mesh, "openai-chat/m", call_id="a")).error.retry_after + 0.01)

    assert (await generate(mesh, "openai-chat/m", call_id="b")).text == "ok"
    assert (await generate(mesh, "openai-chat/m", "bedrock/b")).tried == ["openai-chat/m"]


@pytest.mark.parametrize(("status", "calls", "rests_once"), [(500, "a", False), (503, "a", True), (500, "ab", True)])
async def test_requests_that_always_fail_do_not_keep_a_model_from_others(
    start_mesh, provider, monkeypatch, status, calls, rests_once
):
    monkeypatch.setattr(breakers, "LONGEST_PAUSE_SECONDS", 0.000001)
    mesh = await start_mesh("router", **provider.settings)
    provider.script = lambda body: Turn(status=status) if "poison" in str(body) else "ok"

    async def poison():
        for call in calls * 3:
            assert (await generate(mesh, "mock/a", call_id=call, messages=[user("poison")])).error.is_provider_trouble
        return (await generate(mesh, "mock/a", "mock/b")).tried

    assert await poison() == ["mock/b" if rests_once else "mock/a"]
    assert (await generate(mesh, "mock/a", call_id="probe")).text == "ok"
    assert await poison() == ["mock/a"]


class Stalling(HttpServer):
    """Says one word, and then only what keeps a connection open."""

    async def respond(self, request, writer):
        writer.write(b'HTTP/1.1 200 OK\r\n\r\ndata: {"choices": [{"delta": {"content": "Hel"}}]}\n\n')
        while not writer.is_closing():
            writer.write(b': alive\n\ndata: {"choices": [{"delta": {"content": ""}}]}\n\n')
            await asyncio.sleep(0.02)


async def test_silence_is_the_lack_of_content(start_mesh, provider):
    async with Stalling() as stalling:
        settings = provider.settings
        settings["providers"]["slow"] = {"api": "openai-chat", "base_url": stalling.url, "timeout_seconds": 0.5}
        provider.script = ["ok"]
        outcome = await generate(await start_mesh("router", **settings), "slow/m", "default")

    assert "silent" in outcome.of("attempt_failed")[0].error.message
    assert outcome.text == "ok"


async def test_a_probe_that_is_under_way_ends_the_rest_before_its_answer_ends(start_mesh, provider, monkeypatch):
    monkeypatch.setattr(silence, "LOOK_SECONDS", 0.05)
    mesh = await start_mesh("router", **provider.settings)
    provider.script = [Turn(status=503), Turn(["word "] * 5000, pace=0.01)]
    probe = asyncio.create_task(generate(mesh))

    async def back():
        return not provider.script and not (await statuses(mesh))[0].resting_reason

    await eventually(back)
    assert probe.cancel()


@pytest.mark.parametrize("status", [400, 401])
async def test_a_key_is_never_echoed_and_a_refusal_is_not_retried(start_mesh, server, status, caplog):
    mesh = await start_mesh("router", providers=server.providers)
    server.replies = [failure(status, "bad: sk-test-secret")]

    outcome = await generate(mesh, "openai-chat/m")

    assert len(outcome.tried) == 1
    assert "sk-test" not in f"{outcome.error.message} {outcome.events} {caplog.text}"
    assert ("key was rejected" in outcome.error.message) == (status == 401)


async def test_replicas_share_a_rest_and_its_probes(start_mesh, provider, cluster, monkeypatch):
    monkeypatch.setattr(breakers, "HEALTHY_SECONDS", 0)
    auth = {"admin_key": "k" * 32, "mesh_secret": "s" * 32}
    replicas = [await start_mesh("router", **provider.settings, **cluster, auth=auth) for _ in range(2)]
    provider.script = lambda body: Turn(status=500) if body["model"] == "a" else "ok"

    tried = [(await generate(mesh, "mock/a", "mock/b")).tried for mesh in replicas * 2]
    assert tried == [["mock/a", "mock/b"]] * 2 + [["mock/b"]] * 2

    await asyncio.sleep(1)
    monkeypatch.setattr(breakers, "SHORTEST_PAUSE_SECONDS", 5)
    crowd = await asyncio.gather(*(generate(mesh, "mock/a", call_id=str(n)) for n, mesh in enumerate(replicas * 10)))
    assert sum(len(outcome.tried) for outcome in crowd) <= 1
    assert all(outcome.error.is_provider_trouble for outcome in crowd)

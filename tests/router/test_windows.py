"""Finding a model's window, and fitting a request to it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.kit.tokens import estimate_input
from runyard.router.window import fit
from tests.router.apis import Replayer, chunk, failure, sse
from tests.router.calls import assistant, generate, request_for, results, statuses, tool_call, user


def turn(n, size=3000, said=0):
    result = results({f"c{n}": f"r{n}{'é' * size}end"})
    return [user(f"q{n}" + "?" * said), assistant(tool_call(f"c{n}")), result, assistant(f"a{n}")]


def results_in(request):
    return [part.tool_result.result for m in request.messages for part in m.parts if part.HasField("tool_result")]


@given(st.integers(450, 12000), st.lists(st.integers(0, 9000), min_size=4, max_size=4), st.sampled_from([0, 2000]))
def test_what_was_said_goes_only_when_short_results_leave_no_room(room, sizes, said):
    def request(sizes):
        earlier = [*turn(0, sizes[0], said), *turn(1, sizes[1], said)]
        return request_for(messages=[*earlier, *turn(2, sizes[2])[:3], *turn(3, sizes[3])[1:3]], history_length=8)

    original = request(sizes)
    fitted, report = fit(original, room)

    assert estimate_input(fitted) <= room
    assert all(text.startswith("r") and text.endswith("end") for text in results_in(fitted))
    assert (report is None) == (fitted == original)
    if report:
        assert report.dropped_messages == 13 - len(fitted.messages) and report.dropped_messages in (0, 4, 8)
        assert report.shortened_parts == sum("shortened" in text for text in results_in(fitted))
        assert not report.dropped_messages or estimate_input(request([200] * 4)) > room


def test_one_large_result_costs_the_others_nothing():
    request = request_for(messages=[*turn(0, 500), *turn(1, 30_000), *turn(2, 500)[:3]], history_length=8)
    fitted, report = fit(request, 6000)
    assert (report.shortened_parts, report.dropped_messages) == (1, 0)
    assert results_in(fitted)[::2] == results_in(request)[::2] and report.tokens_after > 5900


async def test_a_stated_window_is_kept_and_a_guessed_one_is_left_to_the_provider(start_mesh, provider):
    mesh = await start_mesh("router", **provider.settings, model_limits={"mock/small": {"context_window": 2000}})
    provider.script = lambda body: "ok"

    outcome = await generate(mesh, "mock/small", messages=[*turn(0), *turn(1)[:3]], history_length=4)
    assert provider.requests[0]["messages"][0]["content"] == "q0" and len(provider.received[0].body) < 2000 * 3
    (status,), report = await statuses(mesh, "mock/small"), outcome.of("attempt_started")[0].shortening
    assert report.tokens_after <= status.context_window - status.output_reserve == 1500 < report.tokens_before

    refusal = await generate(mesh, "mock/small", messages=[user("x" * 2**20)])
    assert (refusal.error.reason, refusal.events) == ("CONTEXT_WINDOW_EXCEEDED", [])
    assert (await generate(mesh, messages=[user("x" * 2**20)])).text == "ok"


async def test_a_request_that_the_provider_finds_too_long_is_cut_and_sent_again(rig):
    mesh, server = rig
    server.replies = [failure(400, "too much", code="context_length_exceeded")]
    assert (await generate(mesh, "openai-chat/m", messages=turn(0)[:3])).text == "ok"
    assert len(server.received[1].body) < 0.6 * len(server.received[0].body)

    server.replies = [failure(400, "prompt is too long: 9 tokens > 5 maximum")]
    error = (await generate(mesh, "anthropic/m")).error
    assert error.reason == "CONTEXT_WINDOW_EXCEEDED"
    assert "5 maximum" in error.message


async def test_a_window_that_a_refusal_names_is_kept_from_then_on(rig):
    mesh, server = rig
    server.replies = [failure(400, "This model's maximum context length is 2048 tokens. However, you requested more.")]
    assert (await generate(mesh, "openai-chat/served", messages=turn(0, 90_000)[:3])).text == "ok"
    assert len(server.received[1].body) < 2048 * 3
    assert (await statuses(mesh, "openai-chat/served"))[0].context_window == 2048


class Ollama(Replayer):
    """Gives its one model a window of 2,048 tokens, and shows that only while the model is loaded."""

    loaded = False

    async def respond(self, request, writer):
        self.loaded |= request.path in ("/api/generate", "/v1/chat/completions")
        running = [{"name": "m:latest", "model": "m:latest", "context_length": 2048}] if self.loaded else []
        if request.path.startswith("/api/"):
            return self.send(writer, 200, {"models": running} if request.path == "/api/ps" else {"done": True})
        answer = chunk({"content": "cut" if len(request.body) > 2048 * 4 else "whole"}, "stop")
        return self.send(writer, 200, sse(answer | {"system_fingerprint": "fp_ollama"}), "text/event-stream")


@pytest.mark.parametrize(("name", "attempts"), [("ollama", 1), ("gpu", 2)])
async def test_ollama_is_never_left_to_cut_a_prompt(start_mesh, name, attempts):
    async with Ollama() as server:
        mesh = await start_mesh("router", providers={name: {"api": "openai-chat", "base_url": f"{server.url}/v1"}})
        await statuses(mesh, f"{name}/m")
        assert not server.loaded

        outcome = await generate(mesh, f"{name}/m", messages=turn(0, 30_000)[:3])

        assert (outcome.text, len(outcome.tried)) == ("whole", attempts)
        assert (await statuses(mesh, f"{name}/m"))[0].context_window == 2048
        assert (
            await generate(mesh, f"{name}/m", messages=[user("x" * 60_000)])
        ).error.reason == "CONTEXT_WINDOW_EXCEEDED"

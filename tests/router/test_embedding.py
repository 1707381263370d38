import math

import huggingface_hub
import pytest
from aiohttp import web

from runyard.v1.router_pb2 import EmbedRequest, GetUsageRequest, RerankRequest
from tests.support.embeddings import ScriptedEmbeddings, hashed_vector
from tests.support.mesh import refused


@pytest.fixture
async def embeddings():
    async with ScriptedEmbeddings() as scripted:
        yield scripted


async def embed(stubs, *texts, **request):
    return [list(each.values) for each in (await stubs.router.Embed(EmbedRequest(texts=texts, **request))).embeddings]


def cosine(first, second):
    return sum(a * b for a, b in zip(first, second, strict=True))


def unit(text):
    vector = hashed_vector(text)
    return pytest.approx([value / math.hypot(*vector) for value in vector], abs=1e-6)


async def test_the_local_model_knows_meaning_and_once_cached_needs_no_hub(start_mesh, monkeypatch):
    mesh = await start_mesh("router")
    money, refund, weather = await embed(mesh, "I want my money back", "How do refunds work?", "It rains in Bergen")
    assert (len(money), cosine(money, money)) == (384, pytest.approx(1))
    assert cosine(money, refund) > 0.4 > 0.2 > cosine(money, weather)
    [late] = await embed(mesh, "It rains in Bergen. " * 45 + "How do refunds work? " * 45)
    assert cosine(late, refund) > 0.3
    assert all(math.isfinite(sum(vector)) for vector in await embed(mesh, "\0", "字" * 100_000))
    with refused("INVALID_ARGUMENT", "blank"):
        await embed(mesh, " ")
    await mesh.stop()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert await embed(await start_mesh("router"), "I want my money back") == [money]


async def test_the_reranker_gives_its_model_cards_scores(start_mesh):
    texts = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "Berlin is well known for its museums.",
    ]
    mesh = await start_mesh("router")
    reply = await mesh.router.Rerank(RerankRequest(query="How many people live in Berlin?", texts=texts))
    assert reply.scores == pytest.approx([8.607, -4.320], abs=0.01)


async def test_a_model_that_cannot_be_used_is_named(start_mesh, tmp_path):
    for model, *said in [(f"local/{tmp_path}", "tokenizer.json"), ("acme/x", "'acme'", "local/")]:
        mesh = await start_mesh("router", embedding={"model": model})
        with refused("FAILED_PRECONDITION", "embedding.model", *said):
            await embed(mesh, "hi")
        await mesh.stop()


async def test_hosted_vectors_are_ordered_cached_for_each_user_and_priced(start_mesh, embeddings):
    mesh = await start_mesh("router", **embeddings.settings(prices={"vectors/words": {"input": 1e6}}))
    assert await embed(mesh, "one", "two words", "one") == [unit("one"), unit("two words"), unit("one")]
    assert await embed(mesh, "three", "one") == [unit("three"), unit("one")]
    await embed(mesh.peer("bob"), "one")
    assert embeddings.texts == ["one", "two words", "three", "one"]
    assert embeddings.received[0][0].headers["Authorization"] == "Bearer embedding-key"
    [total] = (await mesh.router.GetUsage(GetUsageRequest(user="root"))).totals
    assert (total.model, total.calls, total.usage.input_tokens, total.usage.cost_usd) == ("vectors/words", 0, 4, 4)


async def test_personal_data_is_kept_from_a_hosted_model(start_mesh, embeddings):
    await embed(await start_mesh("router", **embeddings.settings()), "write to ada@example.com", redact_pii=True)
    [sent] = embeddings.texts
    assert sent.startswith("write to ")
    assert "ada@" not in sent


async def test_bedrock(start_mesh, embeddings):
    provider = {"api": "bedrock", "base_url": embeddings.url, "api_key": "k", "region": "eu-west-1"}
    embedding = {"model": "aws/amazon.titan-embed-text-v2:0", "dimensions": 256, "query_prefix": "q: "}
    mesh = await start_mesh("router", providers={"aws": provider}, embedding=embedding)
    assert await embed(mesh, "one", "two", query=True) == [unit("q: one"), unit("q: two")]
    request, body = min(embeddings.received, key=lambda pair: pair[1]["inputText"])
    assert (request.path, request.headers["Authorization"]) == (
        "/model/amazon.titan-embed-text-v2:0/invoke",
        "Bearer k",
    )
    assert body == {"inputText": "q: one", "dimensions": 256}


async def test_a_blip_is_retried_and_bad_answers_are_clear_errors(start_mesh, embeddings):
    answers = [web.Response(status=429, headers={"retry-after-ms": "1"}), None]

    async def answer(_):
        return answers.pop(0)

    mesh, embeddings.intercept = await start_mesh("router", **embeddings.settings()), answer
    assert await embed(mesh, "one") == [unit("one")]
    for text in ("<html>", "[]", '{"data": []}', '{"data": [{"embedding": [0]}]}', '{"data": [{"embedding": [NaN]}]}'):
        answers.append(web.json_response(text=text))
        with refused("UNAVAILABLE", "vectors/words", "no usable vectors"):
            await embed(mesh, "two")
    answers.append(web.json_response({"error": {"message": "bad key embedding-key"}}, status=401))
    with refused("FAILED_PRECONDITION", "PROVIDER_KEY_REJECTED") as caught:
        await embed(mesh, "two")
    assert "embedding-key" not in caught.value.details()

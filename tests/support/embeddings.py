"""An embedding endpoint on loopback that costs no CPU: texts are near when they share words."""

import re
import zlib

from aiohttp import web


def hashed_vector(text, dimensions=64):
    vector = [0.0] * dimensions
    for word in re.findall(r"\w+", text.lower()) or [text]:
        code = zlib.crc32(word.encode())
        vector[code % dimensions] += 1 + code % 7 / 10 if code >> 20 & 1 else -1.05
    return vector


class ScriptedEmbeddings:
    """Speaks OpenAI's and Bedrock's APIs. Usage: `await start_mesh(**embeddings.settings())`."""

    def __init__(self, embed=hashed_vector):
        self.embed = embed
        # Each request with its JSON body, and every text in them.
        self.received, self.texts = [], []
        # If set, it is awaited with each body, and a response that it gives is sent instead.
        self.intercept = None

    async def __aenter__(self):
        application = web.Application(client_max_size=2**26)
        application.router.add_route("*", "/{path:.*}", self._answer)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def settings(self, model="words", providers=(), **more):
        provider = {"api": "openai-chat", "base_url": f"{self.url}/v1", "api_key": "embedding-key"}
        return {
            "providers": {"vectors": provider, **dict(providers)},
            "embedding": {"model": f"vectors/{model}"},
            **more,
        }

    async def _answer(self, request):
        body = await request.json() if request.can_read_body else None
        self.received.append((request, body))
        if self.intercept and (response := await self.intercept(body)) is not None:
            return response
        texts = body.get("input") or [body["inputText"]]
        self.texts += texts
        tokens = sum(len(text.split()) for text in texts)
        if "inputText" in body:
            return web.json_response({"embedding": self.embed(texts[0]), "inputTextTokenCount": tokens})
        data = [{"index": index, "embedding": self.embed(text)} for index, text in enumerate(texts)]
        return web.json_response({"data": data[::-1], "usage": {"prompt_tokens": tokens}})

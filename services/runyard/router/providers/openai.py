"""OpenAI's two APIs. The SDK does transport, credentials and statuses."""

from typing import Any

import httpx2
import openai
from openai._models import FinalRequestOptions

from runyard.ext import Endpoint, ModelCall
from runyard.router.providers.chat_request import chat_body
from runyard.router.providers.chat_stream import ChatParser
from runyard.router.providers.content import Json
from runyard.router.providers.faults import classify, unreachable
from runyard.router.providers.responses_request import responses_body
from runyard.router.providers.responses_stream import ResponsesParser
from runyard.router.providers.wire import STREAM_TIMEOUT, StreamParser, http_options, read_stream, sendable
from runyard.v1.router_pb2 import Completion

# The SDK's `post` makes these anew each time, with a deep copy of every default.
_POST = FinalRequestOptions.construct(method="post", url="", timeout=STREAM_TIMEOUT)


class _Sdk(openai.AsyncOpenAI):
    """Works out an address's headers once. The SDK would merge and check them for every request."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._first_requests: dict[str, httpx2.Request] = {}

    def platform_headers(self) -> dict[str, str]:
        return {}  # They describe this machine, and no API needs them.

    def _build_request(self, options: FinalRequestOptions, *, retries_taken: int = 0) -> httpx2.Request:
        if not isinstance(options.content, bytes):
            return super()._build_request(options, retries_taken=retries_taken)
        if not (first := self._first_requests.get(options.url)):
            first = super()._build_request(options.model_copy(update={"content": b""}))
            del first.headers["content-length"]
            self._first_requests[options.url] = first
        return httpx2.Request(
            first.method, first.url, headers=first.headers, content=options.content, extensions=first.extensions
        )


def openai_client(endpoint: Endpoint) -> openai.AsyncOpenAI:
    client = _Sdk(
        base_url=endpoint.base_url,
        # Given no key, the SDK would take the environment's.
        api_key=endpoint.api_key or "none",
        default_headers=endpoint.headers,
        max_retries=0,
        http_client=openai.DefaultAioHttpClient(**http_options(endpoint)),
    )
    if endpoint.base_url:
        # What the environment holds is meant for OpenAI, and the SDK has no option to leave it unread.
        client.organization = client.project = client.admin_api_key = None
        client._custom_headers = endpoint.headers
    return client


class OpenAiClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._sdk = openai_client(endpoint)

    async def stream(self, path: str, body: Json, parser: StreamParser) -> Completion:
        content, headers = sendable(body)
        options = _POST.model_copy(update={"url": path, "content": content, "headers": headers})
        try:
            response = await self._sdk.request(httpx2.Response, options, stream=True)
        except openai.APIStatusError as error:
            raise classify(error.status_code, error.body, error.response.headers) from None
        except (openai.APIConnectionError, httpx2.HTTPError) as error:
            raise unreachable(error) from None
        return await read_stream(response, parser)

    async def close(self) -> None:
        await self._sdk.close()


class ChatClient(OpenAiClient):
    async def body(self, call: ModelCall) -> Json:
        return chat_body(call.model, call.request) | dict(self.endpoint.options)

    async def generate(self, call: ModelCall) -> Completion:
        parser = ChatParser(call, self.endpoint.accept_unfinished_streams)
        return await self.stream("/chat/completions", await self.body(call), parser)


class ResponsesClient(OpenAiClient):
    async def body(self, call: ModelCall) -> Json:
        return responses_body(call.model, call.request) | dict(self.endpoint.options)

    async def generate(self, call: ModelCall) -> Completion:
        return await self.stream("/responses", await self.body(call), ResponsesParser(call))

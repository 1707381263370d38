"""OpenAI's two APIs. The SDK says where they are, and with which headers to call them."""

import openai

from runyard.ext import Endpoint, ModelCall
from runyard.router.providers.chat_request import chat_body
from runyard.router.providers.chat_stream import ChatParser
from runyard.router.providers.content import Json
from runyard.router.providers.direct import DirectApi
from runyard.router.providers.responses_request import responses_body
from runyard.router.providers.responses_stream import ResponsesParser
from runyard.router.providers.wire import http_options
from runyard.v1.router_pb2 import Completion


class _Sdk(openai.AsyncOpenAI):
    def platform_headers(self) -> dict[str, str]:
        return {}  # They describe this machine, and no API needs them.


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
    path: str

    def __init__(self, endpoint: Endpoint) -> None:
        sdk, self.endpoint = openai_client(endpoint), endpoint
        self.api = DirectApi(sdk.base_url, self.path, {**sdk.auth_headers, **sdk.default_headers})

    async def close(self) -> None:
        await self.api.close()


class ChatClient(OpenAiClient):
    path = "chat/completions"

    async def body(self, call: ModelCall) -> Json:
        return chat_body(call.model, call.request) | dict(self.endpoint.options)

    async def generate(self, call: ModelCall) -> Completion:
        parser = ChatParser(call, self.endpoint.accept_unfinished_streams)
        return await self.api.stream(await self.body(call), parser)


class ResponsesClient(OpenAiClient):
    path = "responses"

    async def body(self, call: ModelCall) -> Json:
        return responses_body(call.model, call.request) | dict(self.endpoint.options)

    async def generate(self, call: ModelCall) -> Completion:
        return await self.api.stream(await self.body(call), ResponsesParser(call))

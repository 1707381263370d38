"""OpenAI's two APIs. The SDK does transport, credentials and statuses."""

import httpx2
import openai
import orjson

from runyard.ext import Endpoint, ModelCall
from runyard.router.providers.chat_request import chat_body
from runyard.router.providers.chat_stream import ChatParser
from runyard.router.providers.faults import classify, unreachable
from runyard.router.providers.responses_request import responses_body
from runyard.router.providers.responses_stream import ResponsesParser
from runyard.router.providers.wire import Json, StreamParser, http_options, read_stream
from runyard.v1.router_pb2 import Completion


def openai_client(endpoint: Endpoint) -> openai.AsyncOpenAI:
    client = openai.AsyncOpenAI(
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
        self._base_url = str(self._sdk.base_url).rstrip("/")

    async def stream(self, path: str, body: Json, parser: StreamParser) -> Completion:
        content = orjson.dumps(body)
        body.clear()  # It is one more copy of the prompt, and would be held for as long as the model takes.
        try:
            # Given a relative address, the SDK parses and joins it anew each time.
            response = await self._sdk.post(
                self._base_url + path, content=content, cast_to=httpx2.Response, stream=True
            )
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

"""Anthropic's Messages API, direct or on Bedrock. The SDK finds credentials, and for Bedrock signs and sends."""

import base64
import json
import re
from typing import Any, TypeVar

import anthropic
import httpx2
import orjson

from runyard.ext import Endpoint, Fault, ModelCall, ProviderError
from runyard.router.providers.content import Content, Json
from runyard.router.providers.direct import DirectApi
from runyard.router.providers.faults import classify, unreachable
from runyard.router.providers.messages_request import messages_body
from runyard.router.providers.messages_stream import MessagesParser
from runyard.router.providers.wire import http_options, read_stream
from runyard.v1.router_pb2 import Completion

Sdk = TypeVar("Sdk", anthropic.AsyncAnthropic, anthropic.AsyncAnthropicBedrock)

# Matches claude-3-5-sonnet-20241022, claude-sonnet-4-20250514 and claude-opus-4-6-v1 alike.
CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d{1,2})(?:-(\d{1,2}))?(?!\d)")
# Bedrock serves the SDK's API version only from this Claude on.
FIRST_WITH_SDK_VERSION = (4, 7)
BEDROCK_VERSION = "bedrock-2023-05-31"


def _connect(kind: type[Sdk], endpoint: Endpoint, **credentials: Any) -> Sdk:
    client = kind(
        base_url=endpoint.base_url,
        default_headers=endpoint.headers,
        max_retries=0,
        open_telemetry=False,  # The router has its own span.
        http_client=anthropic.DefaultAioHttpClient(**http_options(endpoint)),
        **credentials,
    )
    if endpoint.base_url:
        # What the environment holds is meant for the vendor, and the SDK has no option to leave it unread.
        client.api_key, client._custom_headers = credentials["api_key"], endpoint.headers
    return client


class AnthropicClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._options = dict(endpoint.options)
        # Given no key, the SDK would look for one in the environment and in files.
        sdk = _connect(anthropic.AsyncAnthropic, endpoint, api_key=endpoint.api_key or "none")
        self._api = DirectApi(sdk.base_url, "v1/messages", sdk.default_headers)

    async def body(self, call: ModelCall) -> Json:
        return messages_body(call.model, call.request) | self._options

    async def generate(self, call: ModelCall) -> Completion:
        return await self._api.stream(await self.body(call), MessagesParser(call))

    async def close(self) -> None:
        await self._api.close()


def bedrock_client(endpoint: Endpoint) -> anthropic.AsyncAnthropicBedrock:
    return _connect(anthropic.AsyncAnthropicBedrock, endpoint, api_key=endpoint.api_key, aws_region=endpoint.region)


class BedrockClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._options = dict(endpoint.options)
        self._sdk = bedrock_client(endpoint)

    async def body(self, call: ModelCall) -> Json:
        body = messages_body(call.model, call.request) | self._options
        version = CLAUDE_VERSION.search(call.model)
        if not version or (int(version[1]), int(version[2] or 0)) < FIRST_WITH_SDK_VERSION:
            body.setdefault("anthropic_version", BEDROCK_VERSION)
        # Bedrock wants the cache mark on a block, and its SDK wants plain values to rework.
        body["messages"][-1]["content"][-1]["cache_control"] = body.pop("cache_control")
        return body

    async def generate(self, call: ModelCall) -> Completion:
        body = json.loads(Content(await self.body(call)).whole())
        try:
            response = await self._sdk.post("/v1/messages", cast_to=httpx2.Response, stream=True, body=body)
        except anthropic.APIStatusError as error:
            raise classify(error.status_code, error.body, error.response.headers) from None
        except (anthropic.APIConnectionError, httpx2.HTTPError) as error:
            raise unreachable(error) from None
        except RuntimeError as error:  # How the SDK says that it found no AWS credentials.
            raise ProviderError(Fault.BAD_KEY, f"it has no api_key, and AWS credentials failed: {error}") from None
        return await read_stream(response, MessagesParser(call), AwsEvents())

    async def close(self) -> None:
        await self._sdk.close()


class AwsEvents:
    """Takes the same events out of AWS's binary frames."""

    def __init__(self) -> None:
        from botocore.eventstream import EventStreamBuffer

        self._frames = EventStreamBuffer()

    def __call__(self, piece: bytes) -> list[bytes]:
        self._frames.add_data(piece)
        return [self._event(frame.headers, frame.payload) for frame in self._frames]

    @staticmethod
    def _event(headers: dict[str, str], payload: bytes) -> bytes:
        fields = orjson.loads(payload or b"{}")
        if headers.get(":message-type") == "event":
            return base64.b64decode(fields.get("bytes", ""))
        return orjson.dumps({"error": {"type": headers.get(":exception-type"), **fields}})

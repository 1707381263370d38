"""Anthropic's Messages API, direct or on Bedrock. The SDK does transport, credentials and statuses."""

import base64
import json
import re
from typing import Any, TypeVar

import anthropic
import httpx2
import orjson

from runyard.ext import Endpoint, Fault, ModelCall, ProviderError
from runyard.router.providers.content import Content, Json
from runyard.router.providers.faults import classify, unreachable
from runyard.router.providers.messages_request import messages_body
from runyard.router.providers.messages_stream import MessagesParser
from runyard.router.providers.wire import STREAM_TIMEOUT, http_options, read_stream, sendable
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


async def _post(sdk: Sdk, headers: dict[str, str], **request: Any) -> httpx2.Response:
    try:
        response: httpx2.Response = await sdk.post(
            "/v1/messages",
            cast_to=httpx2.Response,
            stream=True,
            options={"headers": headers, "timeout": STREAM_TIMEOUT},
            **request,
        )
    except anthropic.APIStatusError as error:
        raise classify(error.status_code, error.body, error.response.headers) from None
    except (anthropic.APIConnectionError, httpx2.HTTPError) as error:
        raise unreachable(error) from None
    return response


class AnthropicClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._options = dict(endpoint.options)
        # Given no key, the SDK would look for one in the environment and in files.
        self._sdk = _connect(anthropic.AsyncAnthropic, endpoint, api_key=endpoint.api_key or "none")

    async def body(self, call: ModelCall) -> Json:
        return messages_body(call.model, call.request) | self._options

    async def generate(self, call: ModelCall) -> Completion:
        content, headers = sendable(await self.body(call))
        return await read_stream(await _post(self._sdk, headers, content=content), MessagesParser(call))

    async def close(self) -> None:
        await self._sdk.close()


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
        body = await self.body(call)
        try:
            response = await _post(self._sdk, {}, body=json.loads(Content(body).whole()))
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

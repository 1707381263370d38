"""Streams from an HTTP API with no SDK in the way, since an SDK's layers cost more CPU than the request itself."""

import ipaddress
import json
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import cached_property

import aiohttp
import httpx2
from yarl import URL

from runyard.kit.allocator import make_room_for
from runyard.router.providers.content import Content, Json
from runyard.router.providers.faults import classify, unreachable
from runyard.router.providers.wire import CONNECT_SECONDS, KEEP_ALIVE_SECONDS, StreamParser, broken, parse_stream
from runyard.v1.router_pb2 import Completion

MAX_ERROR_BYTES = 2**20


class DirectApi:
    def __init__(self, base_url: object, path: str, headers: Mapping[str, object]) -> None:
        """The address and headers are those that the vendor's SDK would use. Of two with one name, the later counts."""
        self._url = URL(str(base_url)) / path
        named = {name.lower(): value for name, value in headers.items() if isinstance(value, str)}
        if self._url.user or self._url.password:  # A login in the address takes the key's place.
            named.pop("authorization", None)
        # These describe the SDK and this machine, and no API needs them.
        self._headers = {name: value for name, value in named.items() if not name.startswith("x-stainless-")}
        self._proxy, self._trust = proxy_for(self._url), httpx2.create_ssl_context()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=self._trust),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        )

    async def stream(self, body: Json, parser: StreamParser) -> Completion:
        response = None
        try:
            async with await self._post(body) as response:
                pieces = response.content.iter_any()
                if response.status >= 300:
                    raise classify(response.status, await _error_in(pieces), response.headers)
                return await parse_stream(pieces, parser)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise (broken if response else unreachable)(error) from None

    async def _post(self, body: Json) -> aiohttp.ClientResponse:
        content = Content(body)
        body.clear()  # It is one more copy of the prompt, and would be held for as long as the model takes.
        data: bytes | AsyncIterator[bytes]
        if content.is_one_piece:
            data, headers = content.whole(), self._headers
            make_room_for(content.size)
        else:
            data, headers = _pieces(content), self._headers | {"content-length": str(content.size)}
        # A redirect would take the prompt and any custom headers elsewhere.
        return await self._session.post(self._url, data=data, headers=headers, proxy=self._proxy, allow_redirects=False)

    async def close(self) -> None:
        await self._session.close()


async def _pieces(content: Content) -> AsyncIterator[bytes]:
    for piece in content:
        yield piece


async def _error_in(pieces: AsyncIterator[bytes]) -> object:
    data = bytearray()
    with suppress(aiohttp.ClientError):
        async for piece in pieces:
            data += piece
            if len(data) > MAX_ERROR_BYTES:
                break
    text = data.decode(errors="replace").strip()
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def proxy_for(url: URL) -> str | None:
    """As the environment says. aiohttp would ask a thread for every request, and knows no networks in NO_PROXY."""
    proxies = urllib.request.getproxies()
    for network in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(url.host or "") in ipaddress.ip_network(network.strip(), strict=False):
                return None
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"

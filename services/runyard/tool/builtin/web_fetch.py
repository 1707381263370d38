"""Reads a web page, and never one on a private network."""

import asyncio
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import Annotated
from urllib.parse import urljoin

from pydantic import Field
from yarl import URL

from runyard.ext import Tool, ToolContext, ToolError, ToolOutput, tool
from runyard.ext.text import clean
from runyard.kit.identity import serves
from runyard.kit.settings.core import MIB
from runyard.kit.settings.tool import WebFetch
from runyard.kit.sharing import offload
from runyard.tool.http_client import HttpClient, NotConnected, decoded, read_start
from runyard.v1.message_pb2 import Hit

Address = IPv4Address | IPv6Address
Networks = Sequence[IPv4Network | IPv6Network]

MAX_PAGE_BYTES = 2 * MIB
MAX_REDIRECTS = 5
CONNECT_SECONDS = 5
QUOTED_CHARACTERS = 500
NOT_CONTENT = ["head", "script", "style", "noscript", "template", "svg", "iframe", "nav", "footer"]
IPV6_UNICAST, NAT64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")
# Not public, though some versions of Python say so; and the address of Azure's host agent.
NOT_PUBLIC = IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32")


@dataclass(frozen=True)
class Page:
    media_type: str = ""
    charset: str | None = None
    body: bytes = b""
    moved_to: str = ""


def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and not any(address in each for each in NOT_PUBLIC)
    carried = IPv4Address(address.packed[-4:]) if address in NAT64 else address.sixtofour
    return is_public(carried) if carried else address in IPV6_UNICAST and address.is_global


async def resolve(host: str) -> list[Address]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [ip_address(each[4][0]) for each in found]


def _parse(text: str, base: URL | None = None) -> URL:
    try:
        url = base.join(URL(text)) if base else URL(text)
        # Parsers disagree on where the host is in a URL with these, and another one decided on approval.
        if url.scheme in ("http", "https") and url.raw_host and not {"@", "\\"} & set(url.raw_authority):
            return url
    except ValueError:
        pass
    raise ToolError("Only a whole http:// or https:// address, with no user name in it, can be fetched.")


async def _get(client: HttpClient, url: URL, allowed: Networks) -> Page:
    try:
        addresses = await resolve(str(url.raw_host))
    except (OSError, ValueError):
        raise ToolError(f"The host {url.raw_host} cannot be found.") from None
    if not all(is_public(address) or any(address in network for network in allowed) for address in addresses):
        raise ToolError(f"{url.raw_host} is a private or link-local address, which web_fetch refuses.")
    for address in addresses[:-1]:
        try:
            return await _get_from(client, url, address)
        except NotConnected:
            continue
    return await _get_from(client, url, addresses[-1])


async def _get_from(client: HttpClient, url: URL, address: Address) -> Page:
    """Connects to the very address that was checked, so a second look-up cannot give another."""
    headers = {"host": str(url.host_port_subcomponent), "accept": "text/html, text/*;q=0.9, */*;q=0.5"}
    name = url.raw_host if url.scheme == "https" else None
    target = url.with_host(str(address))
    async with client.request("GET", target, CONNECT_SECONDS, headers=headers, server_hostname=name) as reply:
        if 300 <= reply.status < 400 and reply.headers.get("location"):
            return Page(moved_to=clean(reply.headers["location"]))
        if reply.status >= 300:
            raise ToolError(f"{url.raw_host} answered HTTP {reply.status}.")
        kind = reply.content_type if "content-type" in reply.headers else "text/html"
        if not (kind.startswith("text/") or kind.endswith(("json", "xml"))):
            raise ToolError(f"The page is {kind}, and web_fetch reads only HTML and text.")
        return Page(kind, reply.charset, await read_start(reply, MAX_PAGE_BYTES))


def _readable(page: Page, url: str) -> tuple[str, str]:
    """The title, and the text as Markdown."""
    if "html" not in page.media_type:
        return "", decoded(page.body, page.charset)
    from bs4 import BeautifulSoup  # Slow to import.
    from markdownify import MarkdownConverter

    from runyard.kit.html_unseen import drop_unseen

    soup = BeautifulSoup(decoded(page.body, page.charset, html=True), "lxml")
    title = soup.title.get_text(strip=True)[:QUOTED_CHARACTERS] if soup.title else ""
    for element in soup(NOT_CONTENT):
        element.decompose()
    for image in soup("img", alt=True):
        image.name, image.string = "span", f" [image: {image['alt']}] " if str(image["alt"]).strip() else ""
    for link in soup("a", href=True):
        try:
            link["href"] = urljoin(url, str(link["href"]))
        except ValueError:
            del link["href"]
    converter = MarkdownConverter(heading_style="atx", strip=["img"], escape_asterisks=False, escape_underscores=False)
    try:
        drop_unseen(soup)
        return title, converter.convert_soup(soup).strip()
    except RecursionError:
        return title, soup.get_text("\n", strip=True)


def fetch_tool(settings: WebFetch, client: HttpClient) -> Tool:
    trusted = [host.lower() for host in settings.trusted_hosts]

    @tool(effect="read", approval="owner", url_argument="url", trusted_hosts=trusted, tenants=settings.tenants)
    async def web_fetch(call: ToolContext, url: Annotated[str, Field(max_length=8192)]) -> ToolOutput:
        """Reads the web page at an address, and gives its text."""
        allowed = settings.allowed_networks if serves(settings.allowed_networks_tenants, call.tenant) else []
        first = current = _parse(url.strip())
        for _ in range(MAX_REDIRECTS + 1):
            page = await _get(client, current, allowed)
            if not page.moved_to:
                break
            current = _parse(page.moved_to, current)
            # Nobody was asked about a trusted host, so an open redirect there must not carry data elsewhere.
            if first.host in trusted and current.host not in trusted:
                raise ToolError(f"The page has moved to another host. Fetch it there: {current}")
        else:
            raise ToolError(f"The page redirects more than {MAX_REDIRECTS} times.")
        title, text = map(clean, await offload(_readable, page, str(current)))
        notice = f"[The page was cut after {MAX_PAGE_BYTES} bytes.]" if len(page.body) > MAX_PAGE_BYTES else ""
        source = Hit(document=url, heading=title, text=text[:QUOTED_CHARACTERS])
        return ToolOutput("\n\n".join(filter(None, [title, text or "The page has no text.", notice])), [source])

    return web_fetch

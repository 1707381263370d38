"""Web search, through Brave or SearXNG."""

import html
import re
from typing import Annotated, Any

from pydantic import Field

from runyard.ext import Tool, ToolError, ToolOutput, tool
from runyard.ext.text import clean, parse_json
from runyard.kit.settings.core import MIB
from runyard.kit.settings.tool import WebSearch
from runyard.tool.http_client import HttpClient, decoded, read_start
from runyard.tool.remote import CONNECT_SECONDS
from runyard.v1.message_pb2 import Hit

BRAVE = "https://api.search.brave.com"
MAX_REPLY_BYTES = 4 * MIB
MAX_TEXT = 1000
HIGHLIGHT = re.compile(r"</?strong>")


def _plain(text: Any) -> str:
    return clean(" ".join(html.unescape(HIGHLIGHT.sub("", str(text or "")[:MAX_TEXT])).split()))


def search_tool(settings: WebSearch, client: HttpClient) -> Tool:
    brave = settings.engine == "brave"
    path = "/res/v1/web/search" if brave else "/search"
    url = str(settings.url or BRAVE).rstrip("/").removesuffix(path) + path
    headers = {"accept": "application/json"}
    if brave and settings.api_key:
        headers["x-subscription-token"] = settings.api_key.get_secret_value()

    @tool(effect="read", tenants=settings.tenants)
    async def web_search(
        query: Annotated[str, Field(min_length=1, max_length=400)], limit: Annotated[int, Field(ge=1, le=20)] = 5
    ) -> ToolOutput:
        """Searches the web, and gives each result's title, address and a snippet."""
        parameters = {"q": query} | ({"count": str(limit)} if brave else {"format": "json"})
        async with client.request("GET", url, CONNECT_SECONDS, params=parameters, headers=headers) as reply:
            if reply.status != 200:
                hint = " Is `json` among its search.formats?" if reply.status == 403 and not brave else ""
                raise ToolError(f"The search engine answered HTTP {reply.status}.{hint}")
            body = decoded(await read_start(reply, MAX_REPLY_BYTES), reply.charset)
        try:
            answer = parse_json(body)
            results = ((answer.get("web") or {}) if brave else answer).get("results") or []
            hits = [
                Hit(
                    document=clean(result["url"]),
                    heading=_plain(result.get("title")),
                    text=_plain(result.get("description" if brave else "content")),
                )
                for result in results
                if str(result.get("url")).startswith(("http://", "https://"))
            ][:limit]
        except (ValueError, AttributeError, TypeError):
            raise ToolError("The search engine's answer is not a list of results.") from None
        text = "\n\n".join(f"{hit.heading}\n{hit.document}\n{hit.text}" for hit in hits)
        return ToolOutput(text or "Nothing was found.", hits)

    return web_search

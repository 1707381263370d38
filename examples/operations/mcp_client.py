"""Asks through MCP's own client: python mcp_client.py MESSAGE"""

import asyncio
import os
import sys

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

HEADERS = {"authorization": f"Bearer {os.environ['KEY']}", "runyard-credentials": f"kube={os.environ['KUBE_TOKEN']}"}


async def ask_the_user(context, form):
    return ElicitResult(action="accept", content={"answer": await asyncio.to_thread(input, f"{form.message}\n> ")})


async def main():
    async with httpx2.AsyncClient(headers=HEADERS, timeout=None) as http:
        transport = streamable_http_client("http://127.0.0.1:8080/mcp", http_client=http)
        async with mcp.Client(transport, elicitation_callback=ask_the_user) as client:
            result = await client.call_tool("ops", {"input": sys.argv[1]})
            print(result.content[0].text)


asyncio.run(main())

"""What the gateway puts on the wire, read without its own libraries."""

import json
import struct

import httpx2

STREAM = {"content-type": "application/connect+json"}


def client(mesh, key=None):
    return httpx2.AsyncClient(base_url=mesh.http, headers={"authorization": f"Bearer {key or mesh.key}"}, timeout=60)


def ask(content="hi", **options):
    return {"input": {"type": "text", "content": content}, "options": options}


def envelope(message):
    data = message if isinstance(message, bytes) else json.dumps(message).encode()
    return struct.pack(">BI", 0, len(data)) + data


async def messages(response):
    """Each message of a Connect stream. The last is its end, with any error."""
    buffer = b""
    async for chunk in response.aiter_bytes():
        buffer += chunk
        while len(buffer) >= 5 and len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5])):
            yield json.loads(buffer[5:end])
            buffer = buffer[end:]


async def server_events(response):
    """Each server-sent event, by field. A comment is under the empty name."""
    event = {}
    async for line in response.aiter_lines():
        if line:
            name, _, value = line.partition(": ")
            event[name] = json.loads(value) if name == "data" else value
        else:
            yield event
            event = {}


def detail(error, kind):
    return next(each["debug"] for each in error["details"] if each["type"] == f"google.rpc.{kind}")

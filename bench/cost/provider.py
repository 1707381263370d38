"""A scripted OpenAI chat endpoint, in a process of its own: raw asyncio, one write for each prepared chunk.

A run's input says how to answer it (see `load.prompt`). A wrong tool result gets a wrong answer.
`GET /held` counts the answers that are held after their first chunk, and `POST /release` lets them go on.
`POST /refund` is a tool that adds, as the calculator does, for runs that need a write.
"""

import asyncio
import functools
import json
import re
import sys
from contextlib import suppress

from bench.cost.load import TOKEN

STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
ENVELOPE = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "scripted"}
held = set()


def event(data):
    line = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(line), line)


def chunk(finish_reason=None, **delta):
    return event(json.dumps(ENVELOPE | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}))


def ending(reason, tokens):
    usage = {"prompt_tokens": 100, "completion_tokens": tokens, "total_tokens": 100 + tokens}
    return (
        chunk(reason) + event(json.dumps(ENVELOPE | {"choices": [], "usage": usage})) + event("[DONE]") + b"0\r\n\r\n"
    )


@functools.cache
def text_chunks(count, token=TOKEN):
    return [chunk(role="assistant", content=token), *[chunk(content=token)] * (count - 1), ending("stop", count)]


@functools.cache
def call_chunks(tool, number):
    opening = {"index": 0, "id": f"call_{number}", "type": "function", "function": {"name": tool, "arguments": ""}}
    arguments = {"index": 0, "function": {"arguments": json.dumps({"expression": f"{number} + 1000"})}}
    return [chunk(role="assistant", tool_calls=[opening]), chunk(tool_calls=[arguments]), ending("tool_calls", 10)]


def answer(messages):
    """The chunks of the run's next turn, the pause after each, and whether to hold after the first."""
    start = max(index for index, message in enumerate(messages) if message["role"] == "user")
    content = messages[start]["content"]
    found = re.search(r'{"calls".*}$', content if isinstance(content, str) else content[-1]["text"])
    if not found:  # A request to summarise a long conversation.
        return text_chunks(20), 0, False
    script = json.loads(found[0])
    results = [message["content"] for message in messages[start:] if message["role"] == "tool"]
    if any(str(number + 1000) not in str(result) for number, result in enumerate(results)):
        return text_chunks(1, f"wrong tool results: {results}"), 0, False
    if len(results) < script["calls"]:
        return call_chunks(script["tool"], len(results)), script["pace"], False
    return text_chunks(script["chunks"]), script["pace"], script["held"]


async def stream(writer, chunks, pace, hold):
    writer.write(STREAM)
    for index, data in enumerate(chunks):
        if writer.is_closing():
            return
        writer.write(data)
        if hold and index == 0:
            held.add(released := asyncio.Event())
            await released.wait()
        if pace and index < len(chunks) - 1:
            await asyncio.sleep(pace)


def other_reply(path, body):
    if path == b"/refund":
        return sum(map(int, json.loads(body)["expression"].split("+")))
    while path == b"/release" and held:
        held.pop().set()
    return len(held)


async def connection(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = re.search(rb"(?i)content-length: *(\d+)", head)
            path, body = head.split()[1], await reader.readexactly(int(length[1]) if length else 0)
            if path.endswith(b"/chat/completions"):
                await stream(writer, *answer(json.loads(body)["messages"]))
            else:
                reply = b"%d" % other_reply(path, body)
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(reply), reply))
    writer.close()


async def serve(port):
    server = await asyncio.start_server(connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))

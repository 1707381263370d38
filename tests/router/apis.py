"""A loopback server that answers with given bodies, and small bodies for each API."""

import base64
import json
import struct
import zlib
from dataclasses import dataclass

from tests.support.provider import HttpServer

APIS = ("openai-chat", "openai-responses", "anthropic")


@dataclass
class Reply:
    body: str | bytes | dict
    status: int = 200
    content_type: str = "text/event-stream"
    headers: dict | None = None


def failure(status, message="it went wrong", headers=None, **fields):
    return Reply({"error": {"message": message, **fields}}, status, "application/json", headers)


class Replayer(HttpServer):
    """Uses up `replies` in order, then says "ok" in the API that the path belongs to. Each API is a provider."""

    def __init__(self):
        super().__init__()
        self.replies = []
        self.connections = set()

    @property
    def providers(self):
        entry = {"base_url": self.url, "api_key": "sk-test-secret"}
        return {api: {"api": api, **entry} for api in APIS} | {"bedrock": {"region": "eu-west-1", **entry}}

    @property
    def last(self):
        return self.received[-1].json

    async def respond(self, request, writer):
        self.connections.add(writer)
        ok = {
            "completions": lambda: chat({"content": "ok"}),
            "responses": lambda: responses(output_message("ok")),
            "messages": lambda: sse(*messages(text_block("ok"))),
            "invoke-with-response-stream": lambda: aws_frames(*messages(text_block("ok"))),
        }
        reply = self.replies.pop(0) if self.replies else ok[request.path.rpartition("/")[2]]()
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        self.send(writer, reply.status, reply.body, reply.content_type, reply.headers)


def sse(*events):
    return "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)


def chunk(delta, finish=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def chat(*deltas, finish="stop", usage=None):
    usage = {"choices": [], "usage": usage or {"prompt_tokens": 10, "completion_tokens": 5}}
    return sse(*map(chunk, deltas), chunk({}, finish), usage, "[DONE]")


def fragment(arguments, name=None, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


def output_message(text, **fields):
    return {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": text}], **fields}


def responses(*items, end="completed", **response):
    done = [{"type": "response.output_item.done", "output_index": n, "item": item} for n, item in enumerate(items)]
    return sse(
        *done, {"type": f"response.{end}", "response": {"usage": {"input_tokens": 10, "output_tokens": 5}, **response}}
    )


def text_block(text):
    return {"type": "text", "text": ""}, {"type": "text_delta", "text": text}


def thinking_block(text, signature):
    deltas = {"type": "thinking_delta", "thinking": text}, {"type": "signature_delta", "signature": signature}
    return {"type": "thinking", "thinking": "", "signature": ""}, *deltas


def tool_block(id, name="lookup", arguments="{}"):
    return {"type": "tool_use", "id": id, "name": name, "input": {}}, {
        "type": "input_json_delta",
        "partial_json": arguments,
    }


def messages(*blocks, stop="end_turn", usage=None, output_tokens=5):
    events = [{"type": "message_start", "message": {"usage": usage or {"input_tokens": 10, "output_tokens": 1}}}]
    for index, (block, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    end = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": output_tokens}}
    return [*events, end, {"type": "message_stop"}]


def aws_frame(headers, payload):
    head = b"".join(
        struct.pack(f"!B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode())
        for name, value in headers.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack("!II", 16 + len(head) + len(body), len(head))
    frame = prelude + struct.pack("!I", zlib.crc32(prelude)) + head + body
    return frame + struct.pack("!I", zlib.crc32(frame))


def aws_frames(*events):
    headers = {":message-type": "event", ":event-type": "chunk"}
    return b"".join(aws_frame(headers, {"bytes": base64.b64encode(json.dumps(e).encode()).decode()}) for e in events)

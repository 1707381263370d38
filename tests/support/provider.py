"""A scripted OpenAI chat endpoint on loopback, and a plain HTTP server to build others on."""

import asyncio
import inspect
import json
from dataclasses import dataclass, field


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class HttpServer:
    """Subclasses write `respond(request, writer)`. Each request is kept in `received`."""

    def __init__(self, port=0):
        self.port = port
        self.received = []
        self._connections = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port, backlog=2048)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _serve(self, reader, writer):
        self._connections.add(asyncio.current_task())
        try:
            while not writer.is_closing():
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
                headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                request = Request(*first.split()[:2], headers, body)
                self.received.append(request)
                await self.respond(request, writer)
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            writer.close()
            self._connections.discard(asyncio.current_task())

    @staticmethod
    def send(writer, status, body, content_type="application/json", headers=None):
        data = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
        fields = {"content-type": content_type, "content-length": len(data), **(headers or {})}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        writer.write(f"HTTP/1.1 {status} -\r\n{head}\r\n".encode() + data)


@dataclass
class Turn:
    """One scripted answer. `text` is a string or a list of chunks; `calls` holds (tool, arguments) pairs."""

    text: str | list = ""
    calls: list = field(default_factory=list)
    input_tokens: int = 10
    output_tokens: int = 5
    # Seconds between chunks.
    pace: float = 0
    # Wait for this event after the text, before finishing.
    hold: asyncio.Event | None = None
    # Drop the connection after the text.
    sever: bool = False
    status: int = 200
    finish: str | None = None


def call(tool, text="", /, **arguments):
    return Turn(text, [(tool, arguments)])


class ScriptedProvider(HttpServer):
    """`script` is a list of turns or strings, used up in order, or a function from the request body to one.

    `by_turn` answers from how far the run has come, which stays right when a step is asked for twice.
    """

    def __init__(self, script=None, port=0):
        super().__init__(port)
        self.script = script or []

    @property
    def requests(self):
        return [request.json for request in self.received]

    @property
    def settings(self):
        return {
            "providers": {"mock": {"api": "openai-chat", "base_url": f"{self.url}/v1", "api_key": "test"}},
            "models": {"default": ["mock/model"]},
            "prices": {"mock/model": {"input": 2.0, "output": 10.0}},
        }

    def by_turn(self, *turns):
        self.script = lambda body: turns[min(steps_taken(body), len(turns) - 1)]

    async def respond(self, request, writer):
        if callable(self.script):
            turn = self.script(request.json)
            turn = await turn if inspect.isawaitable(turn) else turn
        elif self.script:
            turn = self.script.pop(0)
        else:
            return self.send(writer, 400, {"error": {"message": "the script did not expect this request"}})
        turn = Turn(turn) if isinstance(turn, str) else turn
        if turn.status != 200:
            return self.send(writer, turn.status, {"error": {"message": turn.text or "scripted failure"}})
        return await self._stream(turn, writer, len(request.json["messages"]))

    @staticmethod
    async def _stream(turn, writer, position):
        def write(data):
            writer.write(b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data))

        def chunk(delta, finish=None, **more):
            choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
            head = {"id": "chat", "object": "chat.completion.chunk", "created": 1, "model": "model"}
            write(json.dumps({**head, "choices": choices, **more}).encode())

        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
        for piece in filter(None, [turn.text] if isinstance(turn.text, str) else turn.text):
            chunk({"content": piece})
            await writer.drain()
            if turn.pace:
                await asyncio.sleep(turn.pace)
        if turn.hold:
            await turn.hold.wait()
        if turn.sever:
            writer.close()
            return
        for index, (tool, arguments) in enumerate(turn.calls):
            opening = {
                "id": f"call_{position}_{index}",
                "type": "function",
                "function": {"name": tool, "arguments": ""},
            }
            chunk({"tool_calls": [{"index": index, **opening}]})
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            chunk({"tool_calls": [{"index": index, "function": {"arguments": text}}]})
        chunk({}, turn.finish or ("tool_calls" if turn.calls else "stop"))
        chunk(None, usage={"prompt_tokens": turn.input_tokens, "completion_tokens": turn.output_tokens})
        write(b"[DONE]")
        writer.write(b"0\r\n\r\n")


def steps_taken(body):
    """How many times the model has spoken since the user last did."""
    roles = [message["role"] for message in body["messages"]]
    return roles[::-1][: roles[::-1].index("user")].count("assistant")

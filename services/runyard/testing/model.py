"""A scripted model behind OpenAI's chat API, so that the router and its SDK run as they do in production."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from runyard.testing.http import HttpServer, Request


@dataclass
class Turn:
    """One scripted answer. `text` is a string or a list of chunks; `calls` holds (tool, arguments) pairs."""

    text: str | list[str] = ""
    calls: list[tuple[str, dict[str, Any] | str]] = field(default_factory=list)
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


Body: TypeAlias = dict[str, Any]
Script: TypeAlias = list[Turn | str] | Callable[[Body], Turn | str | Awaitable[Turn | str]]


def call(tool: str, text: str = "", /, **arguments: Any) -> Turn:
    return Turn(text, [(tool, arguments)])


def steps_taken(body: Body) -> int:
    """How many times the model has spoken since the user last did."""
    roles = [message["role"] for message in reversed(body["messages"])]
    return roles[: roles.index("user")].count("assistant")


class ScriptedModel(HttpServer):
    """`script` is a list of turns or strings, used up in order, or a function from a request's body to one."""

    def __init__(self, script: Script | None = None, port: int = 0) -> None:
        super().__init__(port)
        self.script: Script = script or []
        self.unexpected: list[str] = []

    @property
    def requests(self) -> list[Body]:
        return [request.json for request in self.received]

    @property
    def settings(self) -> dict[str, Any]:
        """What makes this a mesh's default model."""
        return {
            "providers": {"mock": {"api": "openai-chat", "base_url": f"{self.url}/v1", "api_key": "test"}},
            "models": {"default": ["mock/model"]},
            "prices": {"mock/model": {"input": 2.0, "output": 10.0}},
        }

    def by_turn(self, *turns: Turn | str) -> None:
        """Answers from how far a run has come, so it serves any number of runs. The last turn repeats."""
        self.script = lambda body: turns[min(steps_taken(body), len(turns) - 1)]

    def check(self) -> None:
        """Fails if a request had no answer in the script, or if an answer was never asked for."""
        unused = [] if callable(self.script) else [f"nothing asked for the turn {turn!r}" for turn in self.script]
        if problems := self.unexpected + unused:
            raise AssertionError(f"the scripted model: {'; '.join(problems)}")

    async def respond(self, request: Request, writer: asyncio.StreamWriter) -> None:
        body = request.json
        try:
            answer = self.script(body) if callable(self.script) else self.script.pop(0)
            answer = await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            why = f"its function raised {error!r}" if callable(self.script) else "no turn is left"
            self.unexpected.append(f"{why}, at a request that ends in {str(body['messages'][-1])[:500]}")
            return self.send(writer, 400, {"error": {"message": f"the script did not expect this request: {why}"}})
        turn = Turn(answer) if isinstance(answer, str) else answer
        if turn.status != 200:
            return self.send(writer, turn.status, {"error": {"message": turn.text or "scripted failure"}})
        return await self._stream(turn, writer, len(body["messages"]))

    @staticmethod
    async def _stream(turn: Turn, writer: asyncio.StreamWriter, position: int) -> None:
        def write(data: bytes) -> None:
            writer.write(b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data))

        def chunk(delta: Body | None, finish: str | None = None, **more: object) -> None:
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

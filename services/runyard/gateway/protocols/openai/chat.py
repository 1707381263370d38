"""A reply as a chat completion."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from runyard.client import changes
from runyard.ext.text import dump_json
from runyard.gateway.protocols import notices, progress, sse
from runyard.gateway.protocols.openai.reply import Reply, digits
from runyard.gateway.protocols.openai.requests import ChatRequest


class Completion:
    def __init__(self, reply: Reply, asked: ChatRequest) -> None:
        self._reply, self._asked = reply, asked
        self._head = {
            "id": "chatcmpl-" + "".join([digits(reply.run.id), *reply.seen[:1]]),
            "created": reply.run.create_time.seconds,
            "model": asked.model,
        }

    async def whole(self) -> dict[str, Any]:
        reply, said = self._reply, ""
        if not await reply.ends_unaided():
            async with aclosing(reply.live()) as stream:
                async for change in stream:
                    if isinstance(change, changes.StepFinished) and change.agent == reply.run.agent:
                        said = change.reply.text if change.reply and change.reply.tool_calls else ""
        if reply.failure:
            raise reply.failure
        text = reply.run.output if reply.succeeded else "\n\n".join(filter(None, [said, reply.notice]))
        text += self._postscript
        message = {"role": "assistant", "content": text or None, "refusal": None, "annotations": self._cited(text)}
        message |= {"tool_calls": self._calls()} if reply.calls else {}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._finish_reason()}
        return self._head | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": self._usage(),
            "runyard": reply.about(),
        }

    async def frames(self) -> AsyncGenerator[str, None]:
        reply, sent, gap = self._reply, list[str](), ""
        # JSON has no room for a preamble or a restart, so it comes in one piece.
        held = self._asked.response_format.type != "text"
        yield self._chunk({"role": "assistant", "content": ""})
        # All that surrounds a piece of text is written once.
        before, _, after = self._chunk({"content": "text"}).rpartition('"text"')
        async with aclosing(reply.live()) as stream:
            async for change in stream:
                match change:
                    case changes.TextAppended(is_answer=True) if not held:
                        sent.append(change.text if change.offset else gap + change.text)
                        gap = "\n\n"
                    case changes.TextRestarted(is_answer=True) if gap:
                        sent.append(notices.RESTARTED)
                        gap = ""
                    case changes.Delayed(delay=delay):
                        yield f": {progress.delayed(delay)}\n\n"  # A comment, which clients skip.
                        continue
                    case _:
                        continue
                yield before + dump_json(sent[-1]) + after
        if reply.failure:
            raise reply.failure
        if rest := (reply.run.output if reply.succeeded and not sent else reply.notice):
            sent.append(gap + rest)
            yield self._chunk({"content": sent[-1]})
        if self._postscript:
            yield self._chunk({"content": self._postscript})
        for index, call in enumerate(self._calls()):
            yield self._chunk({"tool_calls": [{"index": index, **call}]})
        cited = self._cited("".join(sent))
        yield self._chunk({"annotations": cited} if cited else {}, self._finish_reason(), runyard=reply.about())
        if self._asked.stream_options.include_usage:
            yield self._chunk({}, choices=[], usage=self._usage())
        yield sse.frame("[DONE]")

    @property
    def _postscript(self) -> str:
        """An agent's answer stays just what it said."""
        return notices.UNHEARD if self._reply.unheard and not self._reply.succeeded else ""

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None, **more: Any) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return sse.frame(dump_json(self._head | {"object": "chat.completion.chunk", "choices": [choice]} | more))

    def _calls(self) -> list[dict[str, Any]]:
        return [
            {"id": wait.id, "type": "function", "function": {"name": wait.name, "arguments": wait.arguments_json}}
            for wait in self._reply.calls
        ]

    def _cited(self, text: str) -> list[dict[str, Any]]:
        return [{"type": "url_citation", "url_citation": each} for each in self._reply.citations(text)]

    def _finish_reason(self) -> str:
        reply = self._reply
        return "tool_calls" if reply.calls else "length" if reply.succeeded and reply.run.truncated else "stop"

    def _usage(self) -> dict[str, Any]:
        usage = self._reply.usage
        return {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens},
        }

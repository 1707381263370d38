"""A reply as a response of the Responses API, and as the events that build it.

A background response can be rejoined on any replica, so its events and their numbers follow from the log alone.
"""

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from runyard.client import changes
from runyard.ext.text import dump_json
from runyard.gateway.protocols import notices, progress, sse
from runyard.gateway.protocols.openai.opening import response_id
from runyard.gateway.protocols.openai.reply import Reply, digits
from runyard.gateway.protocols.openai.requests import Choice, ResponsesRequest
from runyard.v1.run_pb2 import RUN_STATE_CANCELLED, RUN_STATE_QUEUED

Json = dict[str, Any]
# The log does not keep how a provider cut its text, so a background response cuts it into words.
_WORD = re.compile(r"\S{0,11}\s|\S{12}")
# Nor does it keep void text. After some, numbers go on from this many times the log's own.
_STRIDE = 10**7


def _echo(asked: ResponsesRequest) -> Json:
    """What a response repeats of its request."""
    shape, choice = asked.text.format, asked.tool_choice
    named = {"name": shape.name, "description": None, "schema": shape.given_schema, "strict": True}
    plain = {"instructions", "previous_response_id", "max_output_tokens", "max_tool_calls", "parallel_tool_calls"}
    return asked.model_dump(include={"model", "tools", "metadata", *plain}) | {
        "tool_choice": choice.model_dump(exclude_unset=True) if isinstance(choice, Choice) else choice,
        "text": {"format": {"type": shape.type} | (named if shape.type == "json_schema" else {})},
        "temperature": 1 if asked.temperature is None else asked.temperature,
        "reasoning": {"effort": asked.reasoning.effort, "summary": None},
        "safety_identifier": asked.safety_identifier or None,
        "top_p": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "top_logprobs": 0,
        "prompt_cache_key": None,
        "truncation": "auto",
        "store": True,
        "service_tier": "default",
    }


class ResponseBuilder:
    def __init__(self, reply: Reply, asked: ResponsesRequest | None = None, after: int = -1) -> None:
        self._reply, self._after, self._id = reply, after, response_id(reply)
        self._echo = _echo(asked or ResponsesRequest(model=reply.run.agent, input=[], metadata=dict(reply.run.labels)))
        # JSON has no room for a preamble or a restart, so it comes in one piece.
        self._held = not reply.background and self._echo["text"]["format"]["type"] != "text"
        self._postscript = notices.UNHEARD if reply.unheard and not reply.background else ""
        self._number = self._index = -1
        # The open message's text, and the end of it that has not been sent.
        self._said: list[str] | None = None
        self._unsent = ""
        # The last message and what follows it. Clients join the text of all, so earlier ones are left out.
        self._output: list[Json] = []

    async def whole(self, source: AsyncGenerator[changes.Change, None]) -> Json:
        async for _ in self._events(source):
            pass
        return self.response()

    async def frames(self) -> AsyncGenerator[str, None]:
        async with aclosing(self._events(self._reply.live())) as events:
            async for event in events:
                if isinstance(event, changes.Delayed):
                    yield f": {progress.delayed(event.delay)}\n\n"  # A comment, which takes no number.
                elif event["sequence_number"] > self._after:
                    yield sse.frame(dump_json(event), event["type"])
        response = self.response()
        self._number = max(self._number, self._after)
        last = self._event("failed" if response["error"] else response["status"], response=response)
        yield sse.frame(dump_json(last), last["type"])

    def error_frame(self, body: Json) -> str:
        flat = {"code": body["code"], "message": body["message"], "param": body["param"]}
        return sse.frame(dump_json(self._event("", error=body, **flat) | {"type": "error"}), "error")

    def response(self) -> Json:
        reply, run, usage = self._reply, self._reply.run, self._reply.usage
        failure = reply.failure if reply.is_over else None
        if not reply.is_over:
            status = "queued" if run.state == RUN_STATE_QUEUED else "in_progress"
        elif failure:
            status = "cancelled" if run.state == RUN_STATE_CANCELLED else "failed"
        else:
            status = "incomplete" if reply.succeeded and run.truncated else "completed"
        ended = reply.waits[-1].create_time if reply.waits else run.end_time
        counts = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cache_read_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        return self._echo | {
            "id": self._id,
            "object": "response",
            "created_at": run.create_time.seconds,
            "completed_at": ended.seconds if status == "completed" else None,
            "status": status,
            "background": reply.background,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "error": {"code": failure.reason.lower(), "message": failure.message} if failure else None,
            "output": [] if failure or not (reply.is_over or reply.waits) else self._output,
            "usage": counts if reply.is_over else None,
            "runyard": reply.about(),
        }

    async def _events(
        self, source: AsyncGenerator[changes.Change, None]
    ) -> AsyncGenerator[Json | changes.Delayed, None]:
        yield self._event("created", response=self.response())
        yield self._event("in_progress", response=self.response())
        async with aclosing(source):
            async for change in source:
                if isinstance(change, changes.Delayed):
                    yield change
                for event in self._project(change):
                    yield event
        for event in self._conclude():
            yield event

    def _project(self, change: changes.Change) -> Iterator[Json]:
        reply = self._reply
        match change:
            case changes.TextAppended(is_answer=True) if not self._held:
                if not change.offset:
                    yield from self._close("commentary")
                yield from self._say(change.text)
            case changes.StepFinished(reply=said) if said and said.tool_calls and change.agent == reply.run.agent:
                if not said.text:
                    self._output = []
                yield from self._close("commentary")
            case changes.Logged(event=event) if event.HasField("text_discarded") and event.agent == reply.run.agent:
                if reply.background:
                    yield from self._say("")
                    self._number = event.sequence * _STRIDE
                    yield from self._void()
            case changes.TextRestarted(is_answer=True) if self._said is not None:
                yield from self._void()
            case changes.AtRest():
                yield from self._notify()

    def _conclude(self) -> Iterator[Json]:
        reply = self._reply
        if reply.succeeded:
            if self._said is None:
                yield from self._say(reply.run.output)
            yield from self._close("final_answer")
        elif reply.notice and (reply.is_over or not self._output):
            yield from self._notify()
        yield from self._close("commentary", "incomplete")
        for wait in reply.calls:
            self._index += 1
            place = {"item_id": f"fc_{digits(wait.id)}", "output_index": self._index}
            call = {"type": "function_call", "id": place["item_id"], "call_id": wait.id, "name": wait.name}
            yield self._item("added", call | {"arguments": "", "status": "in_progress"})
            yield self._event("function_call_arguments.delta", **place, delta=wait.arguments_json)
            yield self._event("function_call_arguments.done", **place, name=wait.name, arguments=wait.arguments_json)
            self._output.append(call | {"arguments": wait.arguments_json, "status": "completed"})
            yield self._item("done", self._output[-1])

    def _notify(self) -> Iterator[Json]:
        yield from self._close("commentary")
        before = self._output
        yield from self._say("\n\n" * bool(before) + self._reply.notice + self._postscript)
        yield from self._close("commentary")
        self._output = before + self._output

    def _void(self) -> Iterator[Json]:
        """Some clients print deltas, and others take each item as it is when done."""
        self._unsent = notices.RESTARTED
        self._said = []
        yield from self._close("commentary", "incomplete")
        self._output = []

    def _say(self, text: str) -> Iterator[Json]:
        if self._said is None:
            self._said, self._index = [], self._index + 1
            yield self._item("added", self._message("in_progress", []))
            yield self._part("content_part.added", part=self._text(""))
        self._said.append(text)
        pieces = _WORD.findall(self._unsent + text) if self._reply.background else [text]
        self._unsent = (self._unsent + text)[sum(map(len, pieces)) :]
        for piece in pieces:
            yield self._part("output_text.delta", delta=piece, logprobs=[])

    def _close(self, phase: str, status: str = "completed") -> Iterator[Json]:
        if self._said is None:
            return
        if self._unsent:
            yield self._part("output_text.delta", delta=self._unsent, logprobs=[])
        part, self._said, self._unsent = self._text("".join(self._said)), None, ""
        for index, cited in enumerate(self._reply.citations(part["text"]) if phase == "final_answer" else ()):
            part["annotations"].append({"type": "url_citation", **cited})
            yield self._part("output_text.annotation.added", annotation_index=index, annotation=part["annotations"][-1])
        yield self._part("output_text.done", text=part["text"], logprobs=[])
        yield self._part("content_part.done", part=part)
        self._output = [self._message(status, [part]) | {"phase": phase}]
        yield self._item("done", self._output[0])

    @staticmethod
    def _text(text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _message(self, status: str, content: list[Json]) -> Json:
        id = f"msg_{digits(self._id)}{self._index}"
        return {"type": "message", "id": id, "role": "assistant", "status": status, "content": content}

    def _item(self, stage: str, item: Json) -> Json:
        return self._event(f"output_item.{stage}", output_index=self._index, item=item)

    def _part(self, kind: str, **fields: Any) -> Json:
        return self._event(
            kind, item_id=self._message("", [])["id"], output_index=self._index, content_index=0, **fields
        )

    def _event(self, kind: str, **fields: Any) -> Json:
        self._number += 1
        return {"type": f"response.{kind}", "sequence_number": self._number, **fields}

"""Parses a stream of OpenAI's Responses API."""

from runyard.ext import ModelCall
from runyard.router.providers.content import Json, given
from runyard.router.providers.faults import classify
from runyard.router.providers.wire import (
    StreamParser,
    call_part,
    completion,
    count,
    text_part,
    thinking_part,
    unfinished,
)
from runyard.v1.message_pb2 import Part
from runyard.v1.router_pb2 import STOP_REASON_END, STOP_REASON_LENGTH, STOP_REASON_REFUSAL, Completion


class ResponsesParser(StreamParser):
    def __init__(self, call: ModelCall) -> None:
        super().__init__(call)
        self._text: list[str] = []
        self._items: dict[int, Json] = {}
        self._calls_begun = 0
        self._response: Json | None = None

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_text.delta":
                self._text.append(event["delta"])
                self.call.write(event["delta"])
            case "response.output_item.added":
                self._calls_begun += event["item"]["type"] == "function_call"
            case "response.output_item.done":
                self._items[event.get("output_index", len(self._items))] = event["item"]
            case "response.completed" | "response.incomplete" | "response.failed":
                self._end(event["type"], event["response"])
            case "error":
                raise classify(None, event)
            case _:
                self.call.unwritten += len(event.get("delta") or "")

    def _end(self, kind: str, response: Json) -> None:
        if reported := response.get("usage"):
            usage, cache = self.call.usage, reported.get("input_tokens_details") or {}
            usage.input_tokens = count(reported.get("input_tokens"))
            usage.output_tokens = count(reported.get("output_tokens"))
            usage.cache_read_tokens = count(cache.get("cached_tokens"))
            usage.cache_write_tokens = count(cache.get("cache_write_tokens"))
        if kind == "response.failed":
            raise classify(None, response)
        self._response, self.ended = response | {"status": kind.removeprefix("response.")}, True

    def finish(self) -> Completion:
        if self._response is None:
            raise unfinished()
        finished = [item for _, item in sorted(self._items.items())]
        items = max(finished, self._response.get("output") or [], key=len)
        contents = [content for item in items if item["type"] == "message" for content in item["content"]]
        refusal = "".join(content.get("refusal") or "" for content in contents)
        parts = _parts(items) if contents else [text_part("".join(self._text)), *_parts(items)]
        call_cut = sum(item["type"] == "function_call" for item in items) < self._calls_begun
        if refusal or (self._response.get("incomplete_details") or {}).get("reason") == "content_filter":
            return completion(parts, STOP_REASON_REFUSAL, refusal)
        if self._response["status"] == "incomplete":
            return completion([*parts, call_part("", "", "")] if call_cut else parts, STOP_REASON_LENGTH)
        if call_cut:
            raise unfinished()
        return completion(parts, STOP_REASON_END)


def _parts(items: list[Json]) -> list[Part]:
    # Reasoning is refused without the ids of the items after it, and those ids without their reasoning.
    reasoning = [item for item in items if item["type"] == "reasoning"]
    replayable = reasoning and all(item.get("encrypted_content") or item.get("content") for item in reasoning)
    parts = []
    for item in items:
        if item["type"] == "reasoning" and replayable:
            parts.append(thinking_part({key: value for key, value in item.items() if value is not None}))
            continue
        if item["type"] == "function_call":
            part = call_part(item.get("call_id"), item["name"], item.get("arguments") or "")
        elif item["type"] == "message" and (text := "".join(piece.get("text") or "" for piece in item["content"])):
            part = text_part(text)
        else:
            continue
        labels = given(id=item.get("id") if replayable else None, phase=item.get("phase"))
        parts += [thinking_part(labels), part] if labels else [part]
    return parts

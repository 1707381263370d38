"""Parses a stream of Anthropic's Messages API."""

from collections import defaultdict

from runyard.ext import Fault, ModelCall, ProviderError
from runyard.ext.text import dump_json
from runyard.router.providers.content import Json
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

STOP_REASONS = {
    "max_tokens": STOP_REASON_LENGTH,
    "model_context_window_exceeded": STOP_REASON_LENGTH,
    "refusal": STOP_REASON_REFUSAL,
}
FIELD_OF_DELTA = {
    "text_delta": "text",
    "input_json_delta": "partial_json",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
}


class MessagesParser(StreamParser):
    def __init__(self, call: ModelCall) -> None:
        super().__init__(call)
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._counts: dict[str, int] = defaultdict(int)
        self._stop: Json = {}

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                if field := FIELD_OF_DELTA.get(event["delta"]["type"]):
                    self._take(event["index"], field, event["delta"][field])
            case "content_block_start":
                block = self._blocks[event["index"]] = event["content_block"]
                for field in block.keys() & FIELD_OF_DELTA.values():
                    self._take(event["index"], field, block[field] or "")
            case "message_start":
                # Its output count is a placeholder.
                self._take_usage((event["message"].get("usage") or {}) | {"output_tokens": 0})
            case "message_delta":
                self._stop |= event["delta"]
                self._take_usage(event.get("usage") or {})
            case "message_stop":
                self.ended = True

    def _take(self, index: int, field: str, piece: str) -> None:
        self._pieces[index, field].append(piece)
        if field == "text":
            self.call.write(piece)
        elif field != "signature":
            self.call.unwritten += len(piece)

    def _take_usage(self, reported: Json) -> None:
        """Counts are cumulative, and the input count leaves cached tokens out."""
        counts, usage = self._counts, self.call.usage
        counts |= {name: count(value) for name, value in reported.items() if count(value)}
        usage.cache_read_tokens = counts["cache_read_input_tokens"]
        usage.cache_write_tokens = counts["cache_creation_input_tokens"]
        usage.input_tokens = counts["input_tokens"] + usage.cache_read_tokens + usage.cache_write_tokens
        usage.output_tokens = counts["output_tokens"]

    def finish(self) -> Completion:
        if not (self.ended and (reason := self._stop.get("stop_reason"))):
            raise unfinished()
        if reason == "schema_enforcement_failed":
            raise ProviderError(Fault.REJECTED, "it could not write an answer that fits the schema")
        parts = [part for index, block in self._blocks.items() if (part := self._part(index, block))]
        explanation = (self._stop.get("stop_details") or {}).get("explanation") if reason == "refusal" else None
        return completion(parts, STOP_REASONS.get(reason, STOP_REASON_END), explanation or "")

    def _part(self, index: int, block: Json) -> Part | None:
        def whole(field: str) -> str:
            return "".join(self._pieces[index, field])

        match block["type"]:
            case "text":
                return text_part(whole("text"))
            case "tool_use":
                return call_part(block["id"], block["name"], whole("partial_json") or dump_json(block.get("input")))
            case "thinking" if whole("signature"):
                return thinking_part(block | {"thinking": whole("thinking"), "signature": whole("signature")})
            case "redacted_thinking":
                return thinking_part(block)
        return None

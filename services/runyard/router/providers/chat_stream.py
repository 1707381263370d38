"""Parses a Chat Completions stream, as each of the compatible servers writes it."""

from dataclasses import dataclass, field

from runyard.ext import Fault, ModelCall, ProviderError
from runyard.ext.text import dump_json
from runyard.router.portable import json_object, plain_arguments
from runyard.router.providers.content import Json, given
from runyard.router.providers.faults import classify
from runyard.router.providers.think_tags import ThinkTags
from runyard.router.providers.wire import (
    StreamParser,
    call_part,
    completion,
    count,
    text_part,
    thinking_part,
    unfinished,
)
from runyard.v1.router_pb2 import STOP_REASON_END, STOP_REASON_LENGTH, STOP_REASON_REFUSAL, Completion

STOP_REASONS = {"length": STOP_REASON_LENGTH, "model_length": STOP_REASON_LENGTH, "content_filter": STOP_REASON_REFUSAL}
FAILED = ("error", "abort", "insufficient_system_resource")
# An older call is found only by its index or id, so that thousands of calls do not take quadratic time.
RECENT_CALLS = 16


@dataclass
class StreamedCall:
    index: int | None
    id: str = ""
    tool: str = ""
    pieces: list[str] = field(default_factory=list)
    extra_content: Json | None = None

    @property
    def arguments(self) -> str:
        """Some servers open with an empty object, and some close by sending the whole call again."""
        pieces = self.pieces[1:] if self.pieces[:1] in (["{}"], ["null"]) else self.pieces
        if len(pieces) > 1 and json_object("".join(pieces)) is None:
            earlier, resent = "".join(pieces[:-1]), plain_arguments(pieces[-1])
            whole = json_object(resent)
            if whole is not None and (resent.startswith(earlier) or whole == json_object(earlier)):
                return resent
        return "".join(pieces)


class ChatParser(StreamParser):
    def __init__(self, call: ModelCall, accept_unfinished: bool) -> None:
        super().__init__(call)
        self._accept_unfinished = accept_unfinished
        self._text = ThinkTags(call.write, call.request.instructions)
        self._refusal: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_details: list[Json] = []
        self._calls: list[StreamedCall] = []
        self._by_index_or_id: dict[int | str | None, StreamedCall] = {}
        self._finish_reason = ""

    def feed(self, event: Json) -> None:
        if usage := event.get("usage"):
            self._take_usage(usage)
        if not (choices := event.get("choices")):
            return
        choice = choices[0]
        self.call.fingerprint = event.get("system_fingerprint") or self.call.fingerprint
        if choice.get("error"):
            raise classify(None, choice)
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        if not (delta := choice.get("delta") or choice.get("message")):
            return
        if content := delta.get("content"):
            if not isinstance(content, str):  # Mistral mixes thinking and text in a list.
                content = "".join(part["text"] for part in content if part["type"] == "text")
            self.call.unwritten += self._text.feed(content)
            if len(delta) == 1:
                return
        self._refusal.append(delta.get("refusal") or "")
        self._reasoning.append(delta.get("reasoning_content") or "")
        self.call.unwritten += len(delta.get("reasoning") or self._reasoning[-1])
        for detail in delta.get("reasoning_details") or ():
            self._take_reasoning_detail(detail)
        for fragment in delta.get("tool_calls") or ():
            self._take_call(fragment)

    def _take_usage(self, reported: Json) -> None:
        usage, cache = self.call.usage, reported.get("prompt_tokens_details") or {}
        usage.input_tokens = count(reported.get("prompt_tokens"))
        # Gemini and xAI bill thinking as output, but count it only in the total.
        beyond_input = count(reported.get("total_tokens")) - usage.input_tokens if usage.input_tokens else 0
        usage.output_tokens = max(count(reported.get("completion_tokens")), beyond_input)
        usage.cache_read_tokens = count(cache.get("cached_tokens") or reported.get("prompt_cache_hit_tokens"))
        usage.cache_write_tokens = count(cache.get("cache_write_tokens"))

    def _take_reasoning_detail(self, detail: Json) -> None:
        """OpenRouter streams a block in fragments, and wants it back whole."""
        last = self._reasoning_details[-1] if self._reasoning_details else {}
        if "data" in detail or any(last.get(key) != detail.get(key) for key in ("type", "index")):
            self._reasoning_details.append(detail)
            return
        for key, value in given(**detail).items():
            last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value

    def _take_call(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        call = self._call_for(fragment.get("index"), fragment.get("id") or "", function.get("name") or "")
        call.extra_content = fragment.get("extra_content") or call.extra_content
        if arguments := function.get("arguments"):
            call.pieces.append(arguments if isinstance(arguments, str) else dump_json(arguments))
            self.call.unwritten += len(call.pieces[-1])

    def _call_for(self, index: int | None, call_id: str, tool: str) -> StreamedCall:
        """Servers omit or reuse indexes, and omit, repeat or vary ids, so a name counts too."""
        known = [*reversed(self._calls[-RECENT_CALLS:]), *map(self._by_index_or_id.get, (call_id, index))]
        peers = [call for call in known if call and (index is None or call.index in (index, None))]
        call = next((call for call in peers if not call_id or call.id in (call_id, "")), None)
        if call is None and peers and index is not None and not tool:
            call = peers[0]
        if call and call.tool and tool and (tool != call.tool or (not call.id and json_object(call.arguments))):
            call = None
        if call is None:
            self._calls.append(call := StreamedCall(index))
        call.id, call.tool = call.id or call_id, call.tool or tool
        self._by_index_or_id[call.index] = self._by_index_or_id[call.id] = call
        return call

    def finish(self) -> Completion:
        if self._finish_reason in FAILED:
            raise ProviderError(Fault.UNAVAILABLE, f"it stopped with the finish reason {self._finish_reason!r}")
        if "MALFORMED_FUNCTION_CALL" in self._finish_reason.upper():  # Gemini.
            raise ProviderError(Fault.MALFORMED, "its tool call was malformed")
        text = self._text.finish(whole=not self._calls and self._finish_reason not in STOP_REASONS)
        refusal = "".join(self._refusal)
        if not self._finish_reason:
            # Nothing but the server's word says that the calls are whole, so they must look it.
            whole = all(json_object(plain_arguments(call.arguments)) is not None for call in self._calls)
            trusted = self.ended or (self._accept_unfinished and all(call.pieces for call in self._calls))
            if not (whole and trusted and (text or refusal or self._calls)):
                raise unfinished()
        signatures = [call.extra_content for call in self._calls]
        echoed = given(
            reasoning_details=self._reasoning_details,
            # DeepSeek wants this back, wherever tools are offered.
            reasoning_content="".join(self._reasoning) if self._calls or self.call.request.tools else None,
            extra_content=signatures if any(signatures) else None,
        )
        parts = [thinking_part(echoed)] if echoed else []
        parts += [text_part(text), *(call_part(call.id, call.tool, call.arguments) for call in self._calls)]
        stop_reason = STOP_REASON_REFUSAL if refusal else STOP_REASONS.get(self._finish_reason, STOP_REASON_END)
        return completion(parts, stop_reason, refusal)

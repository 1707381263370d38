"""A model on this machine's CPU, by hub name or folder, through mistralrs."""

import json
import string
from collections.abc import Callable, Sequence
from typing import Any

from runyard.ext import Endpoint, Fault, ModelCall, Provider, ProviderError
from runyard.router.providers import local_prompts as prompts
from runyard.router.providers.local_process import ModelProcess, Reply
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_USER, Message, Part, ToolCall, ToolDefinition
from runyard.v1.router_pb2 import (
    STOP_REASON_END,
    STOP_REASON_LENGTH,
    STOP_REASON_TOOL_CALLS,
    Completion,
    GenerateRequest,
)

DEFAULT_OUTPUT_TOKENS = 1024
CHOICE_TOKENS, ARGUMENT_TOKENS = 64, 128


def _without_loops(request: GenerateRequest) -> dict[str, Any]:
    """Penalises a run of tokens that has come before. Quotes get more room, and a digit ends a run."""
    allowed = 32 if prompts.examples_for(request.messages[-1]) else 8
    return {"dry_multiplier": 0.8, "dry_allowed_length": allowed, "dry_sequence_breakers": list(string.digits)}


def _held_to(schema: dict[str, Any]) -> dict[str, Any]:
    # Without fixed separators a small model can write whitespace for ever.
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}
    return {"grammar_type": "json_schema", "grammar": json.dumps({**schema, "x-guidance": layout})}


def _function(tool: ToolDefinition) -> str:
    function = {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.input_schema_json)}
    return json.dumps({"type": "function", "function": function})


class _Attempt:
    """One model call, which may take several prompts. They share its limit on output, and all count in its usage."""

    def __init__(self, process: ModelProcess, call: ModelCall) -> None:
        self._process, self._call, self._request = process, call, call.request

    async def run(self) -> Reply:
        request, native_tools = self._request, await self._process.load()
        options: dict[str, Any] = {"temperature": request.settings.temperature}
        if native_tools and request.tools:
            options["tool_schemas"] = [_function(tool) for tool in request.tools]
        # A model that must be led to a call cannot tell when to stop either, so results are followed by its answer.
        elif request.tools and request.messages[-1].speaker == SPEAKER_USER and (calling := await self._led_call()):
            return calling
        elif request.output_schema_json:
            options |= _held_to(json.loads(request.output_schema_json))
        elif not native_tools:
            options |= _without_loops(request)
        chat = prompts.native(request) if native_tools else prompts.answering(request)
        return await self._ask(chat, None, self._call.write, **options)

    async def _led_call(self) -> Reply | None:
        """The model picks a tool or none from a list, and then writes arguments that are held to its schema."""
        question, tools = prompts.question_in(self._request), self._request.tools
        tool = await self._choose(question, tools)
        # Among many tools a small model seldom picks none, so its pick must also win against none alone.
        if tool is None or (len(tools) > 1 and not await self._choose(question, [tool])):
            return None
        schema = json.loads(tool.input_schema_json)
        if required := schema.get("required"):
            known = schema.get("properties", {})
            schema |= {"properties": {name: known.get(name, {}) for name in required}, "additionalProperties": False}
        chat = prompts.filling(question, tool.name, list(schema.get("properties", ())))
        arguments = await self._ask(chat, ARGUMENT_TOKENS, **_held_to(schema))
        return None if arguments.cut else Reply(calls=[(tool.name, arguments.text)])

    async def _choose(self, question: str, tools: Sequence[ToolDefinition]) -> ToolDefinition | None:
        by_name = {tool.name: tool for tool in tools}
        names = "|".join([prompts.NO_TOOL, *by_name])
        choice = await self._ask(prompts.choosing(question, tools), CHOICE_TOKENS, grammar_type="regex", grammar=names)
        return by_name.get(choice.text)

    async def _ask(
        self, chat: prompts.Chat, most: int | None, write: Callable[[str], None] | None = None, **options: Any
    ) -> Reply:
        left = (self._request.settings.max_output_tokens or DEFAULT_OUTPUT_TOKENS) - self._call.usage.output_tokens
        if left <= 0:
            return Reply(cut=True)
        request = {"messages": chat, "max_tokens": min(most or left, left), "temperature": 0, **options}
        return await self._process.ask(request, self._call.usage, write)


class LocalClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._processes: dict[str, ModelProcess] = {}

    async def generate(self, call: ModelCall) -> Completion:
        reply = await _Attempt(self._processes.setdefault(call.model, ModelProcess(call.model)), call).run()
        if reply.cut and reply.calls:
            raise ProviderError(Fault.CUT_OFF, "the output limit cut a tool call short")
        parts = [Part(text=reply.text)] if reply.text else []
        for index, (tool, arguments) in enumerate(reply.calls):
            call_id = f"call_{len(call.request.messages)}_{index}"
            parts.append(Part(tool_call=ToolCall(id=call_id, tool=tool, arguments_json=arguments)))
        reason = STOP_REASON_LENGTH if reply.cut else STOP_REASON_TOOL_CALLS if reply.calls else STOP_REASON_END
        return Completion(message=Message(speaker=SPEAKER_ASSISTANT, parts=parts), stop_reason=reason)

    async def close(self) -> None:
        for process in self._processes.values():
            await process.close()


# Leading a model to a call takes up to three more prompts, each with its examples.
LOCAL = Provider("local", LocalClient, free=True, context_window=8192, tool_preamble_tokens=800)

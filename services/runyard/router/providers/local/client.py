"""Speaks Chat Completions to each local model's own llama.cpp server."""

import httpx2
import orjson

from runyard.ext import Endpoint, Fault, ModelCall, ProviderError
from runyard.router.endpoints import LOCAL_MODEL
from runyard.router.providers.chat_request import chat_body
from runyard.router.providers.chat_stream import ChatParser
from runyard.router.providers.content import Json
from runyard.router.providers.faults import classify
from runyard.router.providers.local.process import ModelProcess, Server
from runyard.router.providers.wire import read_stream
from runyard.v1.router_pb2 import Completion

# A small model that starts to repeat itself would otherwise go on until its window is full.
DEFAULT_OUTPUT_TOKENS = 1024
NO_TOOLS = "its chat template has no place for tools. Offer it none (--no-tools), or choose a model that can call them"
GREETING = "Hi! What can you do?", "I answer questions myself, and call a tool when a request needs one."
READING = (
    '<reference label="1" source="pool.md">\nThe pool opens at 7.\n</reference>\n\nWhen does the pool open?',
    "The pool opens at 7 [1].",
)


class LocalClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._options = dict(endpoint.options)
        self._threads = self._options.pop("threads", None)
        if self._threads is not None and (type(self._threads) is not int or self._threads < 1):
            raise ValueError("options.threads must be a whole number above 0")
        self._processes: dict[str, ModelProcess] = {}

    async def _server(self, call: ModelCall) -> Server:
        if call.model not in self._processes:
            self._processes[call.model] = ModelProcess(call.model, call.context_window, self._threads)
        return await self._processes[call.model].server()

    async def body(self, call: ModelCall) -> Json:
        return _body(call, await self._server(call)) | self._options

    async def generate(self, call: ModelCall) -> Completion:
        server = await self._server(call)
        # llama.cpp would drop the tools, and the model would make up what they might have said.
        if call.request.tools and not server.takes_tools:
            raise ProviderError(Fault.REJECTED, NO_TOOLS)
        content = orjson.dumps(await self.body(call))
        try:
            async with server.http.stream("POST", "/v1/chat/completions", content=content) as response:
                if response.is_error:
                    await response.aread()
                    raise _refusal(response)
                return await read_stream(response, ChatParser(call, False))
        except httpx2.HTTPError:
            raise ProviderError(Fault.UNAVAILABLE, "its process stopped; it may be out of memory") from None

    async def close(self) -> None:
        for process in self._processes.values():
            await process.close()


def _body(call: ModelCall, server: Server) -> Json:
    body = chat_body("local", call.request)
    for message in body["messages"]:
        if isinstance(message["content"], str) and message["role"] != "system":
            message["content"] = _as_plain_text(message["content"], server.markers)
    if call.model == LOCAL_MODEL and call.request.tools:
        _show_an_answer_without_tools(body["messages"])
    # Thinking takes minutes on a CPU, so it has to be asked for.
    template = {"enable_thinking": bool(call.request.settings.effort)}
    return {"temperature": 0, "max_tokens": DEFAULT_OUTPUT_TOKENS, "chat_template_kwargs": template} | body


def _show_an_answer_without_tools(messages: list[Json]) -> None:
    """Until it has seen one, the default model calls a tool for a greeting, or for what a passage already says."""
    asked = [message for message in messages if message["role"] == "user"]
    has_passages = "<reference " in asked[-1]["content"]
    if has_passages or len(asked) == 1:
        question, answer = READING if has_passages else GREETING
        start = messages.index(asked[0])
        messages[start:start] = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _as_plain_text(text: str, markers: list[str]) -> str:
    """llama.cpp reads the template's markers wherever they stand, so a document could otherwise forge a turn."""
    for marker in markers:
        text = text.replace(marker, f"{marker[0]}\N{ZERO WIDTH SPACE}{marker[1:]}")
    return text


def _refusal(response: httpx2.Response) -> ProviderError:
    """A template that raises is reported as status 500, but the same request would only fail again."""
    try:
        error = response.json()["error"]
        return classify(400, error | {"message": error["message"].strip().rpartition("\n")[2]})
    except (ValueError, LookupError, TypeError):
        return classify(response.status_code, response.text)

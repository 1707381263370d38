"""One connection to an MCP server."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import httpx2
import mcp_types as types
from mcp import Client
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from runyard.ext import ToolError
from runyard.kit.node import Lifecycle
from runyard.kit.settings.tool import McpServer
from runyard.tool.calls import Call, InNeed, ServerFailure, Unauthorized
from runyard.tool.ledger import PAUSE_SECONDS
from runyard.tool.mcp import transports
from runyard.tool.mcp.questions import Dialogue
from runyard.tool.mcp.results import cause, meaning, text_of
from runyard.tool.mcp.transports import Exchange, current_exchange

MAX_PAGES = 100
# How long a question that may belong to any of several calls waits for the others to end.
SORTING_SECONDS = 5
POLL_SECONDS = 0.1


class SessionLost(Exception):
    """The server has forgotten this session, and so refused the call."""


@dataclass(eq=False)
class _OpenCall:
    call: Call
    dialogue: Dialogue
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)
    # The server asked in mid-call, so no error says that it did nothing.
    asked: bool = False
    # The need that a read ends with, whatever the server then answers.
    need: InNeed | None = None


_current_call: ContextVar[_OpenCall | None] = ContextVar("call", default=None)
_listed: ContextVar[list[dict[str, Any]]] = ContextVar("listed")


@contextmanager
def _exchanging(exchange: Exchange) -> Iterator[Exchange]:
    token = current_exchange.set(exchange)
    try:
        yield exchange
    finally:
        current_exchange.reset(token)


async def _keep_listed(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Takes the tools as they came, since the SDK refuses a whole list for a flaw in one tool."""
    result = await send(message)
    if message.method != "tools/list":
        return result
    tools = [tool for tool in result["tools"] if isinstance(tool, dict) and isinstance(tool.get("name"), str)]
    _listed.get().extend(tools)
    return result | {"tools": [{"name": tool["name"], "inputSchema": _header_marks(tool)} for tool in tools]}


def _header_marks(tool: dict[str, Any]) -> dict[str, Any]:
    """The SDK still needs the properties, which may mark arguments to be sent as headers too."""
    with suppress(AttributeError, LookupError, TypeError):
        properties = tool["inputSchema"]["properties"].items()
        return {"type": "object", "properties": {name: each for name, each in properties if isinstance(each, dict)}}
    return {"type": "object"}


class Connection:
    """It opens and closes in a task of its own, as the SDK's cancel scopes demand."""

    def __init__(
        self, settings: McpServer, granted: Mapping[str, str], lifecycle: Lifecycle, call_seconds: float
    ) -> None:
        self.calls: list[_OpenCall] = []
        self.usable = True
        self.used_at = time.monotonic()
        self._settings = settings
        self._client: Client | None = None
        self._opening = Exchange({})
        self._problem = "it closed the connection"
        self._overflowed = False
        self._tried, self._unused = asyncio.Event(), asyncio.Event()
        # Each request has a deadline of its own, and a paused call outlasts any.
        timeout = httpx2.Timeout(call_seconds + PAUSE_SECONDS, connect=call_seconds / 2)
        self.task = lifecycle.spawn(
            self._hold(
                transports.over_pipes(settings, self._pipe_ended)
                if settings.command
                else transports.over_http(settings, granted, timeout)
            )
        )

    def retire(self) -> None:
        """Closes once the calls under way have ended."""
        self.usable = False
        if not self.calls:
            self._unused.set()

    async def opened(self) -> Client:
        await self._tried.wait()
        if self._client is None:
            raise self._failure(f"cannot be reached: {self._problem}", self._opening)
        return self._client

    async def tools(self) -> list[dict[str, Any]]:
        client, cursor = await self.opened(), None
        _listed.set([])
        with _exchanging(Exchange({})) as exchange:
            try:
                async with asyncio.timeout(self._settings.connect_seconds):
                    for _ in range(MAX_PAGES):
                        if not (cursor := (await client.list_tools(cursor=cursor)).next_cursor):
                            break
            except Exception as error:
                self.retire()
                raise self._failure(f"did not list its tools: {cause(error, exchange)}", exchange) from None
        return _listed.get()

    async def call(self, name: str, arguments: dict[str, Any], call: Call) -> str:
        client = await self.opened()
        this = _OpenCall(call, Dialogue(f"{self._settings.name}.{name}", call.met))
        token = _current_call.set(this)
        self.calls.append(this)
        try:
            result = await self._converse(client, name, arguments, this)
        except Exception:
            if not this.need:
                raise
        finally:
            _current_call.reset(token)
            self.calls.remove(this)
            self.used_at = time.monotonic()
            if not self.usable:
                self.retire()
        if this.need:
            raise this.need
        if result.is_error:
            raise ToolError(text_of(result))
        return text_of(result)

    async def _converse(
        self, client: Client, name: str, arguments: dict[str, Any], this: _OpenCall
    ) -> types.CallToolResult:
        """A server of the stateless revision asks by ending the request, which is then sent again with the answers."""
        dialogue, resumed, relisted = this.dialogue, this.dialogue.round, False
        meta: Any = {"runyard/idempotency-key": this.call.call_id}
        while True:
            responses, state = dialogue.responses(), dialogue.round.request_state if dialogue.round else None
            try:
                with _exchanging(Exchange(this.call.headers(), only_first=True)) as exchange:
                    result = await client.session.call_tool(
                        name,
                        arguments,
                        input_responses=responses,
                        request_state=state,
                        meta=meta,
                        allow_input_required=True,
                    )
            except SessionNotFoundError:
                self.retire()
                raise SessionLost from None
            except MCPError as error:
                if exchange.too_long or self._overflowed:
                    raise transports.reply_too_long() from None
                if error.code == types.INVALID_PARAMS and state and dialogue.round is resumed:
                    dialogue.start_again()  # The state has expired, or was made by a server that has since restarted.
                elif error.code == types.HEADER_MISMATCH and not relisted:
                    await self.tools()
                    relisted = True
                else:
                    meant = meaning(error, exchange)
                    raise (ServerFailure(str(meant)) if this.asked else meant) from None
                continue
            if isinstance(result, types.CallToolResult):
                return result
            dialogue.begin(result)
            if not result.input_requests:
                await asyncio.sleep(POLL_SECONDS)

    async def _asked_in_mid_call(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        """A server of an earlier revision asks while the call is open, perhaps with half of its work done."""
        if this := await self._asker():
            this.asked = True
            async with this.asking:
                with suppress(ToolError):
                    try:
                        return this.dialogue.reply(params)
                    except InNeed as lack:
                        if this.call.ask is None:
                            this.need = this.need or lack
                        elif met := await this.call.ask(lack.need):
                            this.dialogue.take(met)
                            return this.dialogue.reply(params)
        return types.ElicitResult(action="cancel")

    async def _asker(self) -> _OpenCall | None:
        """Only a question on a call's own HTTP stream says whose it is. A guess could put it to another user."""
        if this := _current_call.get():
            return this if this in self.calls else None
        candidates = [each for each in self.calls if not each.asking.locked()]
        deadline = time.monotonic() + SORTING_SECONDS
        while len(candidates) > 1 and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
            candidates = [each for each in candidates if each in self.calls]
        return candidates[0] if len(candidates) == 1 else None

    async def _hold(self, transport: Any) -> None:
        current_exchange.set(self._opening)
        try:
            async with AsyncExitStack() as stack:
                client = Client(
                    transport,
                    # A result that breaks its own output schema is still what happened, so it is passed on.
                    validate_tool_results=False,
                    cache=None,
                    middleware=[_keep_listed],
                    elicitation_callback=self._asked_in_mid_call,
                )
                async with asyncio.timeout(self._settings.connect_seconds):
                    self._client = await stack.enter_async_context(client)
                self._tried.set()
                await self._unused.wait()
        except Exception as error:
            self._problem = cause(error, self._opening)
        finally:
            self._client, self.usable = None, False
            self._tried.set()

    def _pipe_ended(self, overflowed: bool) -> None:
        """A program that has exited is started again before a call, rather than leave that call in doubt."""
        self._overflowed |= overflowed
        self.retire()

    def _failure(self, what: str, exchange: Exchange) -> ToolError:
        message = f"The MCP server {self._settings.name} {what}."
        return Unauthorized(message, exchange.challenge) if exchange.status == 401 else ToolError(message)

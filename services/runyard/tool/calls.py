"""Runs one call: its deadline, its retries and what its failures mean."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from opentelemetry.trace import StatusCode

from runyard.ext import OutcomeUnknown, Tool, ToolContext, ToolError
from runyard.kit.errors import Outage, RunyardError
from runyard.kit.identity import Caller
from runyard.kit.node import Node
from runyard.kit.retry import pause
from runyard.kit.telemetry import traceparent
from runyard.tool.ledger import LOST, Lease
from runyard.tool.outcomes import cut, failed, outcome, still_unknown, succeeded, unknown
from runyard.tool.secrecy import Secrets
from runyard.tool.usage import Usage
from runyard.v1.message_pb2 import EFFECT_READ, EFFECT_WRITE, Effect
from runyard.v1.tool_pb2 import CallToolResponse

log = logging.getLogger(__name__)

TRIES = 3


class ServerFailure(OutcomeUnknown):
    """The other side answered that it failed, perhaps half way. For a read, that is the end of it."""


@dataclass(frozen=True, kw_only=True)
class Call(ToolContext):
    """What Runyard's own tools know beyond what extensions do."""

    caller: Caller
    effect: Effect.ValueType
    collections: Sequence[str]
    prefer_shared: bool
    redact_pii: bool
    # The span of the RPC. A write runs apart from its RPC, so it does not inherit that.
    parent: str

    def headers(self) -> dict[str, str]:
        """What goes out with the call, over any protocol."""
        headers = {"idempotency-key": quote(self.call_id, safe="/:"), "traceparent": traceparent()}
        return {name: value for name, value in headers.items() if value}


class Runner:
    def __init__(self, node: Node, usage: Usage) -> None:
        self._tracer = node.tracer
        self._limits = node.settings.limits
        self._usage = usage
        self._secrets = Secrets(node.settings.tools)

    async def run(
        self, tool: Tool, arguments: dict[str, Any], call: Call, lease: Lease | None = None
    ) -> CallToolResponse:
        """Only a read has no lease."""
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool.name,
            "gen_ai.tool.call.id": call.call_id,
        }
        started = time.monotonic()
        with self._tracer.span(f"execute_tool {tool.name}", attributes, parent=call.parent) as span:
            if lease:
                response = await self._change(tool, arguments, call, lease)
            else:
                response = await self._read(tool, arguments, call)
            if outcome(response) != "succeeded":
                span.set_attribute("error.type", outcome(response))
                span.set_status(StatusCode.ERROR)
        self._usage.count(call.tenant, tool.name, outcome(response), time.monotonic() - started)
        return response

    async def _read(self, tool: Tool, arguments: dict[str, Any], call: Call) -> CallToolResponse:
        for tries in range(TRIES):
            if tries:
                await pause(tries)
            response = await self._try(tool, arguments, call)
            if not response.outcome_unknown:
                return response
        return failed(response.result)

    async def _change(self, tool: Tool, arguments: dict[str, Any], call: Call, lease: Lease) -> CallToolResponse:
        in_doubt = lease.in_doubt
        for tries in range(1 if call.effect == EFFECT_WRITE else TRIES):
            if tries:
                await pause(tries + 2)
            if not await lease.held():
                return unknown(LOST)
            response = await self._try(tool, arguments, call)
            if response.is_error and in_doubt:
                response = still_unknown(response)
            if response.HasField("need") or not response.outcome_unknown:
                break
            in_doubt = True
        return response

    async def _try(self, tool: Tool, arguments: dict[str, Any], call: Call) -> CallToolResponse:
        seconds, limit = tool.timeout_seconds or self._limits.tool_seconds, self._limits.tool_result_bytes
        half_way = failed if call.effect == EFFECT_READ else unknown
        try:
            async with asyncio.timeout(seconds) as deadline:
                response = succeeded(await tool.run(arguments, call), limit)
            response.result = self._secrets.hidden_in_result(response.result)
            return response
        except ToolError as error:
            return failed(self._said(error))
        except ServerFailure as error:
            return half_way(self._said(error))
        except OutcomeUnknown as error:
            return unknown(self._said(error))
        except Outage as error:
            if call.effect == EFFECT_READ:
                raise  # The run waits for the peer, rather than answer without it.
            return unknown(error.message)
        except RunyardError as error:
            return failed(error.message)
        except (Exception, SystemExit) as error:
            if deadline.expired():
                return unknown(f"{tool.name} timed out: it gave no answer within {seconds:g} s.")
            log.exception("a tool raised an exception", extra={"tool": tool.name})
            return half_way(f"{tool.name} failed with {type(error).__name__}; the tool service's log has the cause.")

    def _said(self, error: Exception) -> str:
        return cut(self._secrets.hidden_in_error(str(error)), self._limits.tool_result_bytes)

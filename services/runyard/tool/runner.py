"""Runs one call: its credential, its deadline, its retries and what its failures mean."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from opentelemetry.trace import StatusCode

from runyard.ext import OutcomeUnknown, Tool, ToolError
from runyard.ext.tools import on_a_thread
from runyard.kit.errors import Outage, RunyardError
from runyard.kit.retry import patiently, pause
from runyard.kit.settings.core import Limits
from runyard.kit.sharing import Threads, working_for
from runyard.kit.telemetry import Tracer
from runyard.tool.calls import Call, InNeed, Refusal, ServerFailure, Unauthorized
from runyard.tool.credentials import Credentials
from runyard.tool.entries import Entry
from runyard.tool.ledger import LOST, Lease
from runyard.tool.outcomes import failed, outcome, still_unknown, succeeded, unknown
from runyard.tool.secrecy import Secrets
from runyard.tool.usage import Usage
from runyard.v1.message_pb2 import EFFECT_READ, EFFECT_WRITE
from runyard.v1.tool_pb2 import CallToolResponse, Need, NeedMet

log = logging.getLogger(__name__)

TRIES = 3
MAX_REFUSALS = 2
MAX_PROMPT_BYTES = 8000


class Runner:
    def __init__(
        self, tracer: Tracer, limits: Limits, usage: Usage, secrets: Secrets, credentials: Credentials
    ) -> None:
        # Apart from all others, so that tools which hang cannot starve the rest of the process.
        self._threads = Threads(64, "tool", spare=16)
        self._tracer = tracer
        self._limits = limits
        self._usage = usage
        self._secrets = secrets
        self._credentials = credentials

    async def run(
        self, entry: Entry, arguments: dict[str, Any], call: Call, lease: Lease | None = None
    ) -> CallToolResponse:
        """Only a read has no lease."""
        name = entry.tool.name
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": call.call_id,
        }
        started = time.monotonic()
        with self._tracer.span(f"execute_tool {name}", attributes, parent=call.parent) as span:
            if lease:
                response = await self._change(entry, arguments, call, lease)
            else:
                response = await self._read(entry, arguments, call)
            if outcome(response) in ("failed", "unknown"):
                span.set_attribute("error.type", outcome(response))
                span.set_status(StatusCode.ERROR)
        self._usage.count(call.tenant, name, outcome(response), time.monotonic() - started)
        return response

    async def _read(self, entry: Entry, arguments: dict[str, Any], call: Call) -> CallToolResponse:
        for tries in range(TRIES):
            if tries:
                await pause(tries)
            response = await self._try(entry, arguments, call, None)
            if not response.outcome_unknown:
                return response
        return failed(response.result)

    async def _change(self, entry: Entry, arguments: dict[str, Any], call: Call, lease: Lease) -> CallToolResponse:
        in_doubt = lease.in_doubt
        for tries in range(1 if call.effect == EFFECT_WRITE else TRIES):
            if tries:
                await pause(tries + 2)
            response = await self._try(entry, arguments, call, lease)
            if response.is_error and in_doubt:
                response = still_unknown(response)
            if response.HasField("need") or not response.outcome_unknown:
                break
            in_doubt = True
        return response

    async def _try(self, entry: Entry, arguments: dict[str, Any], call: Call, lease: Lease | None) -> CallToolResponse:
        """One send that the server may act on. One that it refuses with a 401 does not count."""
        name, limit = entry.tool.name, self._limits.tool_result_bytes
        half_way = failed if call.effect == EFFECT_READ else unknown
        refusals: list[Refusal] = []
        try:
            while True:
                if granted := await self._granted(entry, call, refusals):
                    call = replace(call, granted=granted)
                if lease and not await lease.held():
                    return unknown(LOST)
                try:
                    value = await self._send(entry.tool, arguments, call, lease)
                except Unauthorized as error:
                    if not entry.credential or len(refusals) == MAX_REFUSALS:
                        raise
                    refusals.append(Refusal(granted, error))
                else:
                    return succeeded(value, partial(self._secrets_of(call).in_result, limit=limit))
        except ToolError as error:
            response = failed(self._secrets_of(call).in_error(str(error), limit))
            if isinstance(error, InNeed):
                response.need.CopyFrom(_shown(error.need, self._secrets_of(call)))
            return response
        except ServerFailure as error:
            return half_way(self._secrets_of(call).in_error(str(error), limit))
        except OutcomeUnknown as error:
            return unknown(self._secrets_of(call).in_error(str(error), limit))
        except Outage as error:
            if call.effect == EFFECT_READ:
                raise  # The run waits for the peer, rather than answer without it.
            return unknown(error.message)
        except RunyardError as error:
            if call.effect == EFFECT_READ and error.is_provider_trouble:
                raise
            return failed(error.message)
        except (Exception, SystemExit) as error:
            log.exception("a tool raised an exception", extra={"tool": name})
            return half_way(f"{name} failed with {type(error).__name__}; the tool service's log has the cause.")

    def _secrets_of(self, call: Call) -> Secrets:
        """Asked once there is something to show, since a call beside this one may have got a token meanwhile."""
        return self._secrets.including(self._credentials.to_hide(call))

    async def _granted(self, entry: Entry, call: Call, refusals: list[Refusal]) -> Mapping[str, str]:
        if self._credentials.connections:
            with suppress(RunyardError):  # A connection that cannot be read stops only the tools that name it.
                await self._credentials.recall(call.caller)
        if not entry.credential:
            return {}
        try:
            async with asyncio.timeout(self._limits.tool_seconds):
                return await patiently(partial(self._credentials.for_call, entry.credential, call, refusals))
        except TimeoutError:
            raise ToolError(
                f"The call was not sent: the credential {entry.credential!r} could not be had in time."
            ) from None

    async def _send(self, tool: Tool, arguments: dict[str, Any], call: Call, lease: Lease | None) -> object:
        seconds = tool.timeout_seconds or self._limits.tool_seconds

        async def ask(need: Need) -> NeedMet | None:
            """The time that a person takes is not the tool's."""
            assert lease
            deadline.reschedule(None)
            try:
                return await lease.ask(_shown(need, self._secrets_of(call)))
            finally:
                with suppress(RuntimeError):  # The call has ended meanwhile.
                    deadline.reschedule(asyncio.get_running_loop().time() + seconds)

        working_for.set((call.caller.tenant, call.caller.user))
        on_a_thread.set(self._threads.run)
        try:
            async with asyncio.timeout(seconds) as deadline:
                return await tool.run(arguments, replace(call, tokens={}, ask=ask if lease else None))
        except TimeoutError:
            if deadline.expired():
                raise OutcomeUnknown(f"{tool.name} timed out: it gave no answer within {seconds:g} s.") from None
            raise


def _shown(need: Need, secrets: Secrets) -> Need:
    need.prompt = secrets.in_result(need.prompt, MAX_PROMPT_BYTES)
    return need

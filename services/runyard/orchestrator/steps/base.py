"""What every kind of step works with."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

from runyard.kit.errors import RunyardError
from runyard.kit.identity import Caller, Viewpoint
from runyard.kit.messages import seconds_of
from runyard.kit.retry import patiently
from runyard.kit.rpc.peers import Peers
from runyard.kit.settings.core import Limits
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine.fold import Place, Step
from runyard.orchestrator.engine.held import HeldRun
from runyard.orchestrator.engine.log import Rider
from runyard.orchestrator.steps.budget import Budget
from runyard.orchestrator.steps.requests import RequestWriter
from runyard.orchestrator.steps.tokens import RunTokens
from runyard.orchestrator.steps.totals import Totals
from runyard.v1.log_pb2 import LogEntry, RunSpec
from runyard.v1.router_pb2 import ModelStatus
from runyard.v1.run_pb2 import RunEvent

if TYPE_CHECKING:
    from grpc.aio import UnaryUnaryMultiCallable

T = TypeVar("T")
Request = TypeVar("Request")
S = TypeVar("S", bound="RunStep")
# Resolves aliases, from a brief cache.
ModelsBehind: TypeAlias = Callable[[Caller, Sequence[str]], Awaitable[Sequence[ModelStatus]]]


class LiveText(Protocol):
    def text(self, step: str, agent: str, piece: str, offset: int) -> None: ...

    def end_text(self, step: str) -> str: ...


def caller_of(run: Record, spec: RunSpec) -> Caller:
    """Whom a run calls other services as."""
    apart = spec.apart
    viewpoint = Viewpoint(apart.user, apart.role, seconds_of(spec.replayed_time)) if apart.purpose else None
    return Caller(run.tenant, run.user_id, spec.role, spec.actor, apart=viewpoint)


@dataclass
class Means:
    """How one run's steps reach the world, and what they have come to together."""

    run: HeldRun
    database: Database
    peers: Peers
    limits: Limits
    models: ModelsBehind
    live_text: LiveText
    tokens: RunTokens
    totals: Totals = field(init=False)

    def __post_init__(self) -> None:
        row, spec = self.run.row, self.run.spec
        self.spec, self.options = spec, spec.request.options
        self.caller = caller_of(row, spec)
        self.totals = Totals(row.agent)
        self.requests = RequestWriter(spec)
        self.budget = Budget(spec.limits, self.totals.usage)

    async def call(self, method: "UnaryUnaryMultiCallable[Request, T]", request: Request) -> T:
        """A call that is safe to repeat, tried until a peer answers or the run's time is up."""

        async def once() -> T:
            async with self.run.reaching_out():
                return await patiently(lambda: self.peers.call(self.caller, method, request))

        return await self.despite_trouble(once)

    async def despite_trouble(self, action: Callable[[], Awaitable[T]], step: Step | None = None) -> T:
        """Repeats an action for as long as a provider that it needs is down or rate limited."""
        while True:
            try:
                return await action()
            except RunyardError as error:
                if not error.is_provider_trouble:
                    raise
                await self.run.sit_out(error, step)


class RunStep(Step):
    """Its state changes only in `apply`, so it is the same whether its entries were just made or read back."""

    def __init__(self, means: Means, place: Place) -> None:
        super().__init__(place)
        self.means = means

    def record(self, entry: LogEntry | RunEvent, rider: Rider | None = None) -> None:
        self.means.run.record(entry if isinstance(entry, LogEntry) else LogEntry(event=entry), self, rider)


class OneEntryStep(RunStep):
    """It is over as soon as it is recorded."""

    entry: LogEntry | None = None

    @property
    def finished(self) -> bool:
        return self.entry is not None

    def apply(self, entry: LogEntry) -> None:
        self.entry = entry


async def open_step(means: Means, kind: type[S], place: Place) -> S:
    recorded = await means.run.open(place)
    return recorded if isinstance(recorded, kind) else kind(means, place)

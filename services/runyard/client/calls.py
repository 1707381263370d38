"""What the client does, written once for both kinds of client."""

import copy
import io
import random
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, TypeAlias, TypedDict, TypeVar, Unpack

import grpc
from google.protobuf.message import Message

from runyard.client.errors import RunyardError
from runyard.client.text import TextTracker
from runyard.v1 import orchestrator_pb2, retrieval_pb2, run_pb2
from runyard.v1.message_pb2 import Attachment
from runyard.v1.run_pb2 import Approval, Run, RunEvent

Request = TypeVar("Request", bound=Message)
Reply = TypeVar("Reply")
if TYPE_CHECKING:
    from runyard.v1.orchestrator_pb2_grpc import OrchestratorServiceStub
    from runyard.v1.retrieval_pb2_grpc import RetrievalServiceStub

    Unary: TypeAlias = grpc.UnaryUnaryMultiCallable[Request, Reply] | grpc.aio.UnaryUnaryMultiCallable[Request, Reply]

DecisionName = Literal["approve", "reject", "skip", "already_done"]
UPLOAD_PIECE_BYTES = 2**20
QUEUE_CHECK_SECONDS = 0.25
# Sending one of these twice does no more than sending it once. So does any request with a `request_id`.
REPEATABLE = ("Get", "List", "Search", "Export", "Diff", "Validate", "WhoAmI", "Cancel", "Ingest", "Upload", "Share")


class RunArguments(TypedDict, total=False):
    """The fields of `CreateRunRequest`."""

    agent: str
    conversation_id: str
    request_id: str
    options: run_pb2.RunOptions | None
    attachments: Sequence[Attachment]
    vars: Mapping[str, str]


class Calls(ABC):
    """Everything that waits is behind the three abstract methods."""

    orchestrator: "OrchestratorServiceStub"
    retrieval: "RetrievalServiceStub"
    _retry_seconds: float
    _reconnect_seconds: float

    @abstractmethod
    async def _reply(self, call: Any) -> Any: ...

    @abstractmethod
    async def _next(self, call: Any) -> Any:
        """A stream's next message, or None at its end."""

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    async def call(self, method: "Unary[Request, Reply]", request: Request) -> Reply:
        """Calls any stub's method, with a request id, safe retries and failures as RunyardError."""
        if "request_id" in request.DESCRIPTOR.fields_by_name:
            request = _identified(request)
        reply: Reply = await self._send(method, lambda: request, hasattr(request, "request_id"))
        return reply

    async def pages(self, method: "Unary[Request, Reply]", request: Request) -> AsyncGenerator[Reply, None]:
        """Each page of a list, fetched as it is needed."""
        cursor: Any = copy.deepcopy(request)
        while True:
            page: Any = await self.call(method, cursor)
            yield page
            if not page.next_page_token:
                return
            cursor.page_token = page.next_page_token

    async def start(self, input: str, **arguments: Unpack[RunArguments]) -> Run:
        """Creates a run and returns at once."""
        request = run_pb2.CreateRunRequest(input=input, **arguments)
        return await self.call(self.orchestrator.CreateRun, request)

    async def run(self, input: str, **arguments: Unpack[RunArguments]) -> Run:
        """Creates a run and returns it once it has ended or waits for a person. Check its `state`."""
        return await self._settled(await self.start(input, **arguments))

    async def wait(self, run_id: str) -> Run:
        """Returns a run once it has ended or waits for a person."""
        return await self._settled(await self._get(run_id))

    def stream(self, input: str, **arguments: Unpack[RunArguments]) -> AsyncGenerator[RunEvent, None]:
        """Creates a run and gives its events up to `run_finished`, each once, reconnecting as needed."""
        request = _identified(run_pb2.CreateRunRequest(input=input, **arguments))
        return self._events(orchestrator_pb2.WatchRunRequest(), request)

    def watch(self, run_id: str, *, after_sequence: int = 0) -> AsyncGenerator[RunEvent, None]:
        """The same for a run that exists."""
        return self._events(orchestrator_pb2.WatchRunRequest(id=run_id, after_sequence=after_sequence), None)

    async def cancel(self, run_id: str) -> Run:
        return await self.call(self.orchestrator.CancelRun, orchestrator_pb2.CancelRunRequest(id=run_id))

    async def pending_approvals(self, run_id: str = "") -> list[Approval]:
        """Oldest first: of one run, or all that the caller may see."""
        request = orchestrator_pb2.ListApprovalsRequest(run_id=run_id, pending_only=True)
        pages = self.pages(self.orchestrator.ListApprovals, request)
        return [approval async for page in pages for approval in page.approvals][::-1]

    async def waiting_for(self, event: RunEvent) -> list[Approval]:
        """What a `run_waiting` event waits for. Empty for any other event, and for a wait that is over."""
        if not event.HasField("run_waiting"):
            return []
        wanted = set(event.run_waiting.approval_ids)
        pending = [approval for approval in await self.pending_approvals(event.run_id) if approval.id in wanted]
        return pending if len(pending) == len(wanted) else []

    async def approve(self, approval_id: str, *, note: str = "") -> Approval:
        return await self.decide(approval_id, "approve", note=note)

    async def decide(self, approval_id: str, decision: DecisionName, *, note: str = "") -> Approval:
        value = run_pb2.Decision.Value(f"DECISION_{decision.upper()}")
        request = orchestrator_pb2.DecideApprovalRequest(id=approval_id, decision=value, note=note)
        return await self.call(self.orchestrator.DecideApproval, request)

    async def ingest(
        self,
        source: str | Path | bytes,
        *,
        collection: str,
        name: str = "",
        metadata: Mapping[str, str] | None = None,
        allow_secrets: bool = False,
    ) -> retrieval_pb2.IngestDocumentResponse:
        """Uploads the file at a path, or bytes. `name`, by default the file's, decides the format."""
        name = name or ("" if isinstance(source, bytes) else Path(source).name)
        header = retrieval_pb2.DocumentHeader(
            collection=collection, name=name, metadata=metadata, allow_secrets=allow_secrets
        )
        # Each attempt opens the file anew, since gRPC may still be reading for the one before.
        reply: retrieval_pb2.IngestDocumentResponse = await self._send(
            self.retrieval.UploadDocument,
            lambda: _pieces(header, _opened(source)),
        )
        return reply

    async def search(
        self,
        query: str,
        *,
        collections: Sequence[str] = (),
        limit: int = 0,
        filter: Mapping[str, str] | None = None,
        rerank: bool | None = None,
    ) -> retrieval_pb2.SearchResponse:
        """Searches the collections named, or else all that the caller can read."""
        names = [collections] if isinstance(collections, str) else collections
        request = retrieval_pb2.SearchRequest(query=query, collections=names, limit=limit, filter=filter, rerank=rerank)
        return await self.call(self.retrieval.Search, request)

    async def _send(self, method: Any, request: Callable[[], Any], identified: bool = False) -> Any:
        patience = _Patience(self._retry_seconds)
        while True:
            try:
                return await self._reply(method(request()))
            except grpc.RpcError as failure:
                error = RunyardError.from_rpc(failure)
            await self._sleep(patience.delay(error, identified or method.name.startswith(REPEATABLE)))

    async def _events(
        self, cursor: orchestrator_pb2.WatchRunRequest, creation: run_pb2.CreateRunRequest | None
    ) -> AsyncGenerator[RunEvent, None]:
        stub, text = self.orchestrator, TextTracker()
        patience = _Patience(self._reconnect_seconds if cursor.after_sequence else self._retry_seconds)
        while True:
            # Until the run's id is known, its request id makes it safe to ask for the run again.
            call = stub.StreamRun(creation) if creation and not cursor.id else stub.WatchRun(cursor)
            try:
                while event := await self._next(call):
                    patience = _Patience(self._reconnect_seconds)
                    cursor.id, cursor.after_sequence = event.run_id, max(cursor.after_sequence, event.sequence)
                    for admitted in text.admit(event):
                        yield admitted
                    if event.HasField("run_finished"):
                        break
                return
            except grpc.RpcError as failure:
                error = RunyardError.from_rpc(failure)
            finally:
                call.cancel()
            await self._sleep(patience.delay(error, repeatable=True))

    async def _get(self, run_id: str) -> Run:
        return await self.call(self.orchestrator.GetRun, orchestrator_pb2.GetRunRequest(id=run_id))

    async def _settled(self, run: Run) -> Run:
        # A run has no events until its turn, which a person may be holding up for days.
        while run.waiting_behind:
            ahead = orchestrator_pb2.ListRunsRequest(
                conversation_id=run.conversation_id, user=run.user, state=run_pb2.RUN_STATE_WAITING
            )
            if (await self.call(self.orchestrator.ListRuns, ahead)).runs:
                return await self._get(run.id)
            await self._sleep(QUEUE_CHECK_SECONDS)
            run = await self._get(run.id)
        async with aclosing(self.watch(run.id)) as events:
            async for event in events:
                if event.HasField("run_finished"):
                    return event.run_finished.run
                if await self.waiting_for(event):
                    break
        return await self._get(run.id)


class _Patience:
    """How long to go on trying, counted from the first failure of an outage."""

    # An attempt that lasted this long had reached the server, as a watch of a waiting run does in silence.
    RECOVERED_SECONDS = 30

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._first = self._last = -float("inf")

    def delay(self, error: RunyardError, repeatable: bool) -> float:
        """The pause before the next attempt. Raises the error if there is to be none."""
        now = time.monotonic()
        if now - self._last > self.RECOVERED_SECONDS:
            self._first = now
        failing = now - self._first
        if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and error.retry_after is not None:
            delay = error.retry_after + random.uniform(0, 0.1)
        elif error.is_outage and repeatable:
            delay = min(1, 0.1 + failing) * random.uniform(0.5, 1)
        else:
            raise error
        if failing + delay > self._seconds:
            raise error
        self._last = now + delay
        return delay


def _identified(request: Request) -> Request:
    identified: Any = copy.deepcopy(request)
    identified.request_id = identified.request_id or uuid.uuid4().hex
    return identified  # type: ignore[no-any-return]


def _opened(source: str | Path | bytes) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")


def _pieces(header: retrieval_pb2.DocumentHeader, file: BinaryIO) -> Iterator[retrieval_pb2.UploadDocumentRequest]:
    with file:
        yield retrieval_pb2.UploadDocumentRequest(header=header)
        while data := file.read(UPLOAD_PIECE_BYTES):
            yield retrieval_pb2.UploadDocumentRequest(data=data)

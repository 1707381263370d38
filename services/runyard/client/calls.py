"""What the client does, written once for both kinds of client."""

import copy
import io
import json
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, TypeAlias, TypedDict, TypeVar, Unpack

import grpc
from google.protobuf.message import Message

from runyard.client.changes import AtRest, Change, TextAppended, as_event
from runyard.client.errors import RunyardError
from runyard.client.functions import CallerTools, Functions, result_json
from runyard.client.link import GrpcLink
from runyard.client.view import RunView
from runyard.v1 import message_pb2, orchestrator_pb2, retrieval_pb2, run_pb2, tool_pb2
from runyard.v1.message_pb2 import Attachment
from runyard.v1.run_pb2 import Approval, Run, RunEvent, Wait

Request = TypeVar("Request", bound=Message)
Reply = TypeVar("Reply")
if TYPE_CHECKING:
    from runyard.v1.orchestrator_pb2_grpc import OrchestratorServiceStub
    from runyard.v1.retrieval_pb2_grpc import RetrievalServiceStub
    from runyard.v1.tool_pb2_grpc import ToolServiceStub

    Unary: TypeAlias = grpc.UnaryUnaryMultiCallable[Request, Reply] | grpc.aio.UnaryUnaryMultiCallable[Request, Reply]

DecisionName = Literal["approve", "reject", "skip", "already_done"]
UPLOAD_PIECE_BYTES = 2**20
# Sending one of these twice does no more than sending it once. So does any request with a `request_id`.
REPEATABLE: tuple[str, ...] = ("Get", "List", "Search", "Export", "Diff", "Validate", "WhoAmI", "Wait")
REPEATABLE += ("Cancel", "Ingest", "Upload", "Share", "StartSignIn", "FinishSignIn", "RevokeConnection")
TEXT_ARGUMENTS = ("input", "agent", "conversation_id", "request_id", "instructions")
TEXT_MAP_ARGUMENTS = ("vars", "labels", "credentials")


class RunArguments(TypedDict, total=False):
    """The fields of `CreateRunRequest`."""

    agent: str
    conversation_id: str
    request_id: str
    options: run_pb2.RunOptions | None
    attachments: Sequence[Attachment]
    vars: Mapping[str, str]
    labels: Mapping[str, str]
    credentials: Mapping[str, str]
    caller_tools: CallerTools
    history: Sequence[message_pb2.Message]
    instructions: str


class Calls:
    orchestrator: "OrchestratorServiceStub"
    retrieval: "RetrievalServiceStub"
    tool: "ToolServiceStub"
    _link: GrpcLink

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
        """Creates a run and returns at once. Give its `caller_tools` again to `wait`, `watch` or `follow`."""
        request, _ = _creation(input, arguments)
        return await self._link.create(request)

    async def run(self, input: str, **arguments: Unpack[RunArguments]) -> Run:
        """Creates a run and returns it once it has ended or waits for somebody. Check its `state`."""
        request, functions = _creation(input, arguments)
        return await self._settled(await self._link.create(request), functions)

    async def get(self, run_id: str) -> Run:
        return await self._link.get(run_id)

    async def wait(self, run_id: str, *, caller_tools: CallerTools = ()) -> Run:
        """Returns a run once it has ended or waits for somebody. A sleep does not end the call."""
        return await self._settled(await self.get(run_id), Functions(caller_tools))

    def stream(self, input: str, **arguments: Unpack[RunArguments]) -> AsyncGenerator[RunEvent, None]:
        """Creates a run and gives its events up to `run_finished`, each once, reconnecting as needed."""
        return self._events(*_creation(input, arguments))

    def watch(
        self, run_id: str, *, after_sequence: int = 0, caller_tools: CallerTools = ()
    ) -> AsyncGenerator[RunEvent, None]:
        """The same for a run that exists."""
        request = orchestrator_pb2.WatchRunRequest(id=run_id, after_sequence=after_sequence)
        return self._events(request, Functions(caller_tools))

    async def follow(
        self, run_id: str, *, after_sequence: int = 0, caller_tools: CallerTools = (), view: RunView | None = None
    ) -> AsyncGenerator[Change, None]:
        """Gives a run's changes up to `Finished`, and keeps `view` up to date with them."""
        view, functions = view or RunView(), Functions(caller_tools)
        view.run = await self.get(run_id)
        async with aclosing(self._link.follow(view, after_sequence)) as changes:
            async for change in changes:
                if not (isinstance(change, AtRest) and await self._serve(view.run, functions)):
                    yield change

    async def steer(self, run_id: str, input: str, *, request_id: str = "") -> Run:
        """Gives a message to a run that is working or waiting."""
        request = orchestrator_pb2.SteerRunRequest(id=run_id, input=input, request_id=request_id)
        return await self.call(self.orchestrator.SteerRun, request)

    async def answer(self, wait_id: str, answer: object = None, *, is_error: bool = False) -> Wait:
        """Answers any wait but an approval, with a value that JSON can hold. `is_error` declines."""
        request = orchestrator_pb2.AnswerWaitRequest(id=wait_id, answer_json=_json(answer), is_error=is_error)
        return await self.call(self.orchestrator.AnswerWait, request)

    async def send_event(self, run_id: str, name: str, data: object = None, *, request_id: str = "") -> None:
        """An event that comes before the run waits for it is kept."""
        request = orchestrator_pb2.SendEventRequest(
            run_id=run_id, name=name, data_json=_json(data), request_id=request_id
        )
        await self.call(self.orchestrator.SendEvent, request)

    async def cancel(self, run_id: str) -> Run:
        return await self.call(self.orchestrator.CancelRun, orchestrator_pb2.CancelRunRequest(id=run_id))

    async def connections(self) -> list[tool_pb2.Connection]:
        """Each system that this user can sign in to, and whether they have."""
        return list((await self.call(self.tool.ListConnections, tool_pb2.ListConnectionsRequest())).connections)

    async def start_sign_in(self, credential: str) -> str:
        """The issuer's page to send this user to."""
        return (await self.call(self.tool.StartSignIn, tool_pb2.StartSignInRequest(credential=credential))).url

    async def finish_sign_in(self, callback_url: str) -> tool_pb2.Connection:
        """Takes the address to which the issuer sent the user back, and wakes their runs that wait for it."""
        return await self.call(self.orchestrator.FinishSignIn, tool_pb2.FinishSignInRequest(callback_url=callback_url))

    async def revoke_connection(self, credential: str) -> bool:
        """Deletes this user's tokens. Says whether the issuer has revoked them too."""
        request = tool_pb2.RevokeConnectionRequest(credential=credential)
        return (await self.call(self.tool.RevokeConnection, request)).revoked_at_issuer

    async def rate(self, run_id: str, rating: Literal["good", "bad"] | None, comment: str = "") -> Run:
        """Rates a run that has ended. None takes the rating back."""
        named = run_pb2.Rating.Value(f"RATING_{(rating or 'unspecified').upper()}")
        request = orchestrator_pb2.RateRunRequest(id=run_id, rating=named, comment=comment)
        return await self.call(self.orchestrator.RateRun, request)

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

    async def approve(
        self, approval_id: str, *, note: str = "", arguments: Mapping[str, Any] | None = None
    ) -> Approval:
        """`arguments` are sent in place of those that the model gave."""
        return await self.decide(approval_id, "approve", note=note, arguments=arguments)

    async def decide(
        self, approval_id: str, decision: DecisionName, *, note: str = "", arguments: Mapping[str, Any] | None = None
    ) -> Approval:
        request = orchestrator_pb2.DecideApprovalRequest(
            id=approval_id,
            decision=run_pb2.Decision.Value(f"DECISION_{decision.upper()}"),
            note=note,
            arguments_json="" if arguments is None else _json(dict(arguments)),
        )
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
        repeatable = identified or method.name.startswith(REPEATABLE)
        return await self._link.send(method, request, repeatable, self._link.retry_seconds)

    async def _events(
        self, start: run_pb2.CreateRunRequest | orchestrator_pb2.WatchRunRequest, functions: Functions
    ) -> AsyncGenerator[RunEvent, None]:
        view = RunView()
        if functions and isinstance(start, orchestrator_pb2.WatchRunRequest) and start.after_sequence:
            # The run may have parked before the cursor, and would then never say so.
            await self._serve(await self.get(start.id), functions)
        async with aclosing(self._link.events(start)) as events:
            async for event in events:
                for change in view.apply(event):
                    if isinstance(change, TextAppended) and change.text == event.text_delta.text:
                        yield event  # Nearly every delta passes as it came, so it is not built again.
                    elif shown := as_event(change, event.run_id):
                        yield shown
                if functions and event.HasField("run_waiting"):
                    await self._serve(await self._link.refresh(event.run_id), functions)

    async def _settled(self, run: Run, functions: Functions) -> Run:
        while await self._serve(run := await self._link.wait(run), functions):
            pass
        return run

    async def _serve(self, run: Run, functions: Functions) -> bool:
        """Answers the run's calls to these functions, in turn. True if there were any."""
        served = False
        while wait := functions.take(run.waits):
            try:
                result, failed = await self._link.invoke(*functions.bind(wait)), False
            except Exception as error:
                result, failed = f"{type(error).__name__}: {error}", True
            await self._hand_in(wait, result, failed)
            # The next call may have been withdrawn meanwhile.
            run, served = await self._link.refresh(run.id), True
        return served

    async def _hand_in(self, wait: Wait, result: object, failed: bool) -> None:
        async def send(value: object) -> None:
            request = orchestrator_pb2.AnswerWaitRequest(id=wait.id, answer_json=result_json(value), is_error=failed)
            request = _identified(request)
            # To give up would have the function run again, so this tries for as long as a stream would.
            await self._link.send(self.orchestrator.AnswerWait, lambda: request, True, self._link.reconnect_seconds)

        try:
            try:
                await send(result)
            except RunyardError as error:
                if error.code not in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED):
                    raise
                await send(f"The function ran, but what it gave could not be passed on: {error.message}")
        except RunyardError as error:
            # That one means that the wait closed while the function ran.
            if error.code != grpc.StatusCode.FAILED_PRECONDITION:
                raise


def _creation(input: str, arguments: RunArguments) -> tuple[run_pb2.CreateRunRequest, Functions]:
    functions = Functions(arguments.get("caller_tools") or ())
    fields: dict[str, Any] = {**arguments, "caller_tools": functions.definitions}
    _check_texts(fields | {"input": input})
    request = run_pb2.CreateRunRequest(input=input, **fields)
    request.request_id = request.request_id or uuid.uuid4().hex
    return request, functions


def _check_texts(fields: Mapping[str, Any]) -> None:
    """Protobuf's own error names no field. This one quotes no value, which may be a token."""
    given = {name: value for name, value in fields.items() if value is not None}
    texts = {name: given[name] for name in TEXT_ARGUMENTS if name in given}
    for name in TEXT_MAP_ARGUMENTS:
        for key, value in dict(given.get(name, {})).items():
            texts |= {f"the key {key!r} of {name}": key, f"{name}[{key!r}]": value}
    for place, value in texts.items():
        if not isinstance(value, str | bytes):
            raise TypeError(f"{place} must be a string, not {type(value).__name__}")


def _json(value: object) -> str:
    return json.dumps(value, allow_nan=False)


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

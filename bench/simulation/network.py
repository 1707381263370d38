"""What stands in for gRPC under the real `Peers` and the generated stubs. It checks no credential and no request."""

import asyncio
import contextvars
import inspect
from contextlib import aclosing, nullcontext
from dataclasses import replace
from functools import partial

import grpc
from google.protobuf.message import Message

from runyard.kit.errors import STATUS_DETAILS, RunyardError, to_status
from runyard.kit.reloading import Reloadable
from runyard.kit.rpc.peers import Peers

END = object()
UNHEARD_MODEL_CALL = "path: model call ends before the router's first word"


class _Tokens:
    def __init__(self, mesh):
        self._mesh = mesh

    def sign(self, caller):
        self.last = replace(caller, mesh=self._mesh)
        return ""


class _Channels:
    def __init__(self, cluster, process, tokens):
        self._cluster, self._process, self._tokens = cluster, process, tokens

    def get(self, service):
        return _Channel(partial(Call, self._cluster, self._process, self._tokens, service))


class _Channel:
    def __init__(self, call):
        self._call = call

    def _method(self, path, request_serializer, response_deserializer, **_):
        return partial(self._call, path)

    unary_unary = unary_stream = stream_unary = _method


def peers_of(cluster, process):
    tokens = _Tokens(mesh=process is not cluster.kernel.world)
    return Peers(_Channels(cluster, process, tokens), tokens)


def _copy(message):
    return type(message).FromString(message.SerializeToString())


def _status(code, *trailers):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), "")


class Call:
    """One RPC. Its messages keep their order in each direction, and it may break between any two."""

    def __init__(self, cluster, client, tokens, service, path, request, metadata):
        self._cluster, self._kernel, self.client, self._caller = cluster, cluster.kernel, client, tokens.last
        _, self._service, self._method = path.split("/")
        self._replies, self._due, self._handler = asyncio.Queue(), {}, None
        self._heard = self._over = False
        self.server = cluster.route(service)
        if not self.server or cluster.mishap("call fails before it is sent", client):
            self.server = None
            self._send(client, self._replies.put_nowait, _status(grpc.StatusCode.UNAVAILABLE))
            self._over = True
            return
        cluster.calls[self] = None
        self._send(self.server, self._arrive, _copy(request))
        if cluster.mishap("call arrives after its caller gave up", client):
            self.cut()

    def _send(self, to, receive, *args):
        if not self._over:
            delay = self._cluster.latency("call's message", to)
            due = self._due[to] = max(self._due.get(to, 0), self._kernel.now + delay)
            to.call_at(due, receive, *args, context=contextvars.Context())

    def _arrive(self, request):
        if not self.server.serving:
            return self.cut()
        self._kernel.note(f"{self._method} from {self.client.name}")
        self._handler = self.server.create_task(self._handle(request))
        self.server.handlers.add(self._handler)
        self._handler.add_done_callback(self.server.handlers.discard)
        return self._cluster.moment(self.client, self.server)

    async def _handle(self, request):
        servicer = self.server.servicers[self._service]
        try:
            with servicer.current if isinstance(servicer, Reloadable) else nullcontext(servicer) as current:
                answer = getattr(current, self._method)(request, self._caller)
                answer = await answer if inspect.isawaitable(answer) else answer
                if isinstance(answer, Message):
                    self._reply(_copy(answer))
                    self._cluster.moment(self.client, self.server)
                else:
                    async with aclosing(answer):
                        async for response in answer:
                            self._reply(_copy(response))
                    self._reply(END)
        except RunyardError as error:
            self._kernel.note(f"{self._method} gives {error.reason}")
            self._reply(_status(error.code, (STATUS_DETAILS, to_status(error).SerializeToString())))
        except asyncio.CancelledError:
            self.cut()
        except Exception as error:
            self._kernel.unhandled(f"in {self._method}", error)
        self._end()

    def _reply(self, reply):
        if not self._over and self._cluster.mishap("call's reply is lost", self.server):
            self.cut()
        self._send(self.client, self._replies.put_nowait, reply)

    def _end(self):
        self._over = True
        self._cluster.calls.pop(self, None)

    def cut(self):
        """The connection is lost, and each side that lives learns of it in its own time."""
        if not self._over:
            self.client.call_later(0.001, self._replies.put_nowait, _status(grpc.StatusCode.UNAVAILABLE))
            self.cancel()

    def cancel(self):
        if self._method == "Generate" and self.server and not self._heard:
            self._heard = True
            self._kernel.count(UNHEARD_MODEL_CALL)
        self._send(self.server, lambda: self._handler and self._handler.cancel())
        self._end()

    async def _next(self):
        try:
            reply = await self._replies.get()
        except asyncio.CancelledError:
            self.cancel()
            raise
        failed = isinstance(reply, Exception)
        self._heard |= not failed or bool(reply.trailing_metadata())
        if failed:
            raise reply
        return reply

    def __await__(self):
        return self._next().__await__()

    async def __aiter__(self):
        while (reply := await self._next()) is not END:
            yield reply

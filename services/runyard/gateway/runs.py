"""The REST routes that read a run and talk to it."""

from google.protobuf.message import Message
from starlette.requests import Request
from starlette.responses import Response

from runyard.ext.text import dump_json
from runyard.gateway import bodies, outcomes, shapes
from runyard.gateway.link import HttpLink
from runyard.gateway.racing import while_connected
from runyard.gateway.upstream import Upstream
from runyard.kit.errors import InvalidArgument
from runyard.v1.orchestrator_pb2 import AnswerWaitRequest, SendEventRequest, SteerRunRequest

STEPS = "includeIntermediateSteps"


async def get(upstream: Upstream, request: Request) -> Response:
    link, with_steps = HttpLink(upstream, request.headers), _with_steps(request)
    return await outcomes.as_it_stands(link, await link.get(request.path_params["id"]), with_steps)


async def wait(upstream: Upstream, request: Request) -> Response:
    link, with_steps = HttpLink(upstream, request.headers), _with_steps(request)
    run = await link.get(request.path_params["id"])
    return await while_connected(request.receive, outcomes.once_settled(link, run, with_steps))


async def steer(upstream: Upstream, request: Request) -> Response:
    given = await bodies.read_shape(request, upstream, shapes.Steering)
    asked = SteerRunRequest(id=request.path_params["id"], input=given.input.content, request_id=_key(request))
    return await _tell(upstream, request, "SteerRun", asked)


async def send_event(upstream: Upstream, request: Request) -> Response:
    given = await bodies.read_shape(request, upstream, shapes.Event)
    asked = SendEventRequest(
        run_id=request.path_params["id"], name=given.name, data_json=dump_json(given.data), request_id=_key(request)
    )
    return await _tell(upstream, request, "SendEvent", asked)


async def answer(upstream: Upstream, request: Request) -> Response:
    given = await bodies.read_shape(request, upstream, shapes.WaitAnswer)
    asked = AnswerWaitRequest(
        id=request.path_params["id"],
        answer_json=dump_json(given.answer),
        is_error=given.is_error,
        request_id=_key(request),
    )
    return await _tell(upstream, request, "AnswerWait", asked)


async def _tell(upstream: Upstream, request: Request, method: str, asked: Message) -> Response:
    await upstream.call(f"OrchestratorService/{method}", asked, request.headers)
    return Response(status_code=204)


def _key(request: Request) -> str:
    return request.headers.get("idempotency-key", "")


def _with_steps(request: Request) -> bool:
    value = request.query_params.get(STEPS, "false").lower()
    if value not in ("true", "false"):
        raise InvalidArgument("BAD_REQUEST", f"{STEPS} must be true or false", fields={STEPS: "not true or false"})
    return value == "true"

"""POST /api/v1/orchestrate: one request, one run, one answer."""

from starlette.requests import Request
from starlette.responses import Response

from runyard.ext.text import dump_json
from runyard.gateway import bodies, outcomes, shapes
from runyard.gateway.link import HttpLink
from runyard.gateway.racing import while_connected
from runyard.gateway.upstream import Upstream
from runyard.kit.ids import new_id
from runyard.v1 import run_pb2 as pb
from runyard.v1.agent_pb2 import ContextOptions, Limits

AGENT = "adaptive"


async def orchestrate(upstream: Upstream, request: Request) -> Response:
    asked = await bodies.read_shape(request, upstream, shapes.Orchestrate)
    link, with_steps = HttpLink(upstream, request.headers), asked.options.response.include_intermediate_steps
    run = await link.create(_run_request(asked, request.headers.get("idempotency-key") or new_id("request")))
    return await while_connected(request.receive, outcomes.once_settled(link, run, with_steps))


def _run_request(asked: shapes.Orchestrate, request_id: str) -> pb.CreateRunRequest:
    options, context = asked.options, asked.options.context
    agents = options.agents.allowed_agents or [AGENT]
    return pb.CreateRunRequest(
        agent=AGENT if AGENT in agents else agents[0],
        input=asked.input.content,
        conversation_id=asked.conversation_id or "",
        request_id=request_id,
        credentials=asked.credentials,
        labels=asked.labels,
        caller_tools=[
            pb.CallerTool(
                name=tool.name,
                description=tool.description,
                input_schema_json=dump_json(tool.input_schema) if tool.input_schema else "",
            )
            for tool in asked.caller_tools
        ],
        options=pb.RunOptions(
            models=_models(options.models),
            tools=options.tools.allowed_tools,
            no_tools=options.tools.allowed_tools == [],
            serial_tools=not options.execution.parallel_tool_execution,
            limits=Limits(max_steps=options.execution.max_steps, max_tool_calls=options.tools.max_tool_calls),
            context=ContextOptions(
                history_window=context.history_window if context.include_history else 0,
                use_memory=context.use_memory,
                collections=["*"] if context.use_rag else [],
                query=context.rag_query or "",
            ),
            redact_pii=options.security.enable_pii_filtering,
        ),
    )


def _models(options: shapes.ModelOptions) -> list[str]:
    first, provider = options.preferred_model, options.preferred_provider
    if provider and not (first or "").startswith(f"{provider}/"):
        first = f"{provider}/{first or '*'}"
    return [first or "default", *options.fallback_models] if first or options.fallback_models else []

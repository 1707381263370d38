import json

from runyard.kit.ids import new_id
from runyard.v1 import tool_pb2 as pb
from runyard.v1.orchestrator_pb2 import DecideApprovalRequest
from tests.support.mesh import Stubs

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def call(stubs, tool, arguments=None, **request):
    """Starts CallTool. The arguments are a value, or text as a model wrote it."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    request.setdefault("call_id", new_id("call"))
    return stubs.tool.CallTool(pb.CallToolRequest(tool=tool, arguments_json=text, **request))


async def result(stubs, tool, arguments=None, **request):
    response = await call(stubs, tool, arguments, **request)
    assert not response.is_error and not response.outcome_unknown, response.result
    return response.result


async def error(stubs, tool, arguments=None, **request):
    response = await call(stubs, tool, arguments, **request)
    assert response.is_error and not response.outcome_unknown, response.result
    return response.result


async def definitions(stubs, *names):
    return {tool.name: tool for tool in (await stubs.tool.ListTools(pb.ListToolsRequest(names=names))).tools}


async def statuses(stubs):
    listed = await stubs.tool.ListTools(pb.ListToolsRequest(with_status=True))
    return {status.name: status for status in listed.statuses}


def traced(stubs):
    """The same stubs, calling within the trace TRACE."""
    again = Stubs(stubs.channel, stubs.key)
    again.metadata.append(("traceparent", f"00-{TRACE}-00f067aa0ba902b7-01"))
    return again


async def approve(stubs, approval):
    await stubs.orchestrator.DecideApproval(DecideApprovalRequest(id=approval.id, decision="DECISION_APPROVE"))

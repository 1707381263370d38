"""What needs both the tool service and a run: finding tools, and a server's questions."""

import json

from runyard.v1.message_pb2 import APPROVER_REVIEWER, WAIT_KIND_QUESTION
from tests.support import runs
from tests.support.provider import call
from tests.tool.test_questions import asking


def offered(body):
    return [tool["function"]["name"] for tool in body["tools"]]


def many_tools(tmp_path, endpoint):
    things = ["invoice", *(f"thing{letter}{other}" for letter in "abcdefghij" for other in "klmnopqrst")]
    paths = {
        f"/{thing}": {"get": {"operationId": f"get_{thing}"}, "delete": {"operationId": f"drop_{thing}"}}
        for thing in things
    }
    (spec := tmp_path / "api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": paths}))
    own = {"drop_invoice": {"approval": "reviewer"}}
    return {"openapi": [{"name": "shop", "spec": spec, "base_url": endpoint.url, "tools": own}]}


async def test_a_found_tool_keeps_its_approval_across_a_restart(start_mesh, provider, endpoint, tmp_path):
    settings = {**provider.settings, "tools": many_tools(tmp_path, endpoint)}
    provider.by_turn(call("tool_search", query="remove an invoice"), call("shop_drop_invoice"), "Gone.")
    mesh = await start_mesh(**settings)
    await runs.apply(mesh, name="clerk", tools=["shop.drop*", "calculator"])
    run = await runs.create(await mesh.user("ann"), agent="clerk")
    (card,) = await runs.pending(mesh, run)
    assert (card.tool, card.approver) == ("shop.drop_invoice", APPROVER_REVIEWER) and not endpoint.received
    await mesh.stop()

    mesh = await start_mesh(**settings)
    await runs.decide(mesh, card)
    assert (await runs.finished(mesh, run)).output == "Gone."
    assert [(request.method, request.path) for request in endpoint.received] == [("DELETE", "/invoice")]
    first, second, third = map(offered, provider.requests)
    assert first == ["calculator", "tool_search"] and second[:3] == [*first, "shop_drop_invoice"] and third == second
    assert "shop_get_invoice" not in second and len(second) <= 12


async def test_a_tool_needs_no_search_but_must_be_the_agents(start_mesh, provider, endpoint, tmp_path):
    mesh = await start_mesh(**provider.settings, tools=many_tools(tmp_path, endpoint))
    provider.by_turn(call("shop.get_invoice"), call("shop.drop_invoice"), "Done.")
    await runs.apply(mesh, name="reader", tools=["*.get_*"])
    assert (await mesh.run(agent="reader")).output == "Done."
    assert [request.method for request in endpoint.received] == ["GET"]
    assert "has no tool" in runs.results_in(provider.requests[-1])[-1]


async def test_a_servers_question_is_put_only_by_an_agent_that_may_ask(start_mesh, provider, tmp_path):
    mesh = await start_mesh(**provider.settings, tools=asking("old", approval="none"))
    provider.by_turn(call("air_pay", file=str(notes := tmp_path / "notes")), "Done.")
    await runs.apply(mesh, name="asks", tools=["air.*", "ask_user"])
    run = await runs.create(mesh, agent="asks")
    (wait,) = await runs.open_waits(mesh, run)
    assert (wait.kind, wait.prompt) == (WAIT_KIND_QUESTION, "Which row, notes?")
    await runs.answer(mesh, wait, {"row": 5})
    await runs.finished(mesh, run)
    assert runs.results_in(provider.requests[-1]) == ["row 5"]

    await runs.apply(mesh, name="mute", tools=["air.*"])
    await mesh.run(agent="mute")
    assert "no seat" in runs.results_in(provider.requests[-1])[0]
    assert notes.read_text() == "paid\npaid\n"

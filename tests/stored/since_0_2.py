"""The kinds of data that releases store since 0.2.0: how to make one of each, and what must still hold of it.

All of it is Bea's. Servers get other ports than at the recording, so nothing here may rest on an address.
"""

import base64
import json
import re

from runyard.v1 import agents_pb2, cases_pb2, message_pb2, run_pb2
from runyard.v1 import orchestrator_pb2 as api
from tests.credentials.issuer import tokens_sent
from tests.support import cases, runs
from tests.support.endpoint import Reply
from tests.support.long_tasks import facts_in, facts_of, is_summary, page, summarising
from tests.support.provider import call, steps_taken

CENTURY = 100 * 365 * 86400
PAGES = 8
PICTURE = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 200
ASK = call("ask_user", question="Which colour?", options=["red", "blue"])
# A run's input is `Case: NAME.` It makes these calls, and then says their last result.
CALLS = {
    "question": [ASK],
    "caller tool": [call("stock")],
    "timer": [call("sleep", seconds=CENTURY // 2)],
    "event": [call("wait_for_event", name="paid")],
    "early event": [ASK, call("wait_for_event", name="paid")],
    "approval": [call("task_create", title="Paint it")],
    "unknown": [call("pay")],
    "sign-in": [call("orders")],
    "token": [ASK, call("orders")],
    "connection": [ASK, call("files")],
    "attachment": [ASK],
    "rated": [call("calculator", expression="6 * 7")],
}
WAITS = dict.fromkeys([*CALLS, "compacted"], "QUESTION") | {"caller tool": "CALLER_TOOL", "timer": "TIMER"}
WAITS |= {"event": "EVENT", "approval": "APPROVAL", "unknown": "APPROVAL", "sign-in": "SIGN_IN"}
del WAITS["rated"]
REQUESTS = {
    "caller tool": {"caller_tools": [{"name": "stock", "description": "Counts the bikes."}]},
    "token": {"credentials": {"shop": "the-sealed-token"}},
    "attachment": {"attachments": [{"name": "bike.png", "media_type": "image/png", "data": PICTURE}]},
    "compacted": {"agent": "reader"},
}


def is_ours(body):
    return is_summary(body) or "Case: " in str(body["messages"])


@summarising
def model(body):
    case, last = re.search(r"Case: ([\w -]+)\.", str(body["messages"]))[1], body["messages"][-1]["content"]
    if case == "compacted":
        read = sum(fact.endswith("c") for fact in facts_in(body))
        return call("read", page=read) if read < PAGES else ASK if "FACT" in last else f"Heard: {last}"
    return (
        CALLS[case][step] if (step := steps_taken(body)) < len(CALLS[case]) and "Wake" not in last else f"Heard: {last}"
    )


def shop(request):
    if request.path == "/read":
        return page(request.json["page"], 3000)
    return Reply("Found.", sever=request.path == "/pay")


def settings(endpoint, issuer):
    issuer.lifetime = CENTURY
    # With its addresses given, the issuer's name is only a name, and the same at every start.
    addresses = {"authorization_url": f"{issuer.url}/authorization", "token_url": f"{issuer.url}/token"}
    drive = issuer.client(kind="oauth", issuer="http://localhost/issuer", **addresses)
    tools = [
        endpoint.tool("pay", approval="none"),
        endpoint.tool("read", effect="read"),
        endpoint.tool("orders", effect="read", credential="shop"),
        endpoint.tool("files", effect="read", credential="drive"),
    ]
    return {
        "tools": {"http": tools},
        "credentials": {"shop": {"kind": "caller"}, "drive": drive},
        "model_limits": {"mock/small": {"context_window": 8000}},
        "limits": {"approval_seconds": CENTURY, "wait_seconds": CENTURY},
    }


async def fill(mesh, issuer):
    bea = mesh.acting_for("bea")
    tools = ["ask_user", "sleep", "wait_for_event", "calculator", "task_create", "pay", "orders", "files"]
    await runs.apply(mesh, name="clerk", tools=tools)
    await runs.apply(mesh, name="reader", model=["mock/small"], tools=["read", "ask_user"], limits={"max_steps": 20})
    await issuer.sign_in(bea, "drive")
    made = {}
    for case in [*WAITS, "rated"]:
        request = {"agent": "clerk", "labels": {"case": case}, **REQUESTS.get(case, {})}
        made[case] = await runs.create(bea, f"Case: {case}.", **request)
        await (runs.open_waits if case in WAITS else runs.finished)(bea, made[case])
    await runs.send_event(bea, made["early event"], "paid", {"euros": 5})
    await bea.orchestrator.RateRun(api.RateRunRequest(id=made["rated"].id, rating="RATING_BAD", comment="Too curt."))
    await cases.keep(mesh, made["rated"], name="a sum", contains=["42"])
    await cases.tried(mesh, "clerk")
    await mesh.agents.Apply(agents_pb2.ApplyRequest(agents=[{"name": "clerk", "tools": tools[:-1]}], percent=10))


async def check(mesh, provider, endpoint):
    bea = mesh.acting_for("bea")

    async def found(**filters):
        return (await mesh.orchestrator.ListRuns(api.ListRunsRequest(user="bea", **filters))).runs

    [rated] = await found(rating="RATING_BAD", labels={"case": "rated"}, query="rated")
    assert (rated.output, (await runs.get(bea, rated)).rating_comment) == ("Heard: 42", "Too curt.")
    [test] = (await mesh.cases.ListTests(cases_pb2.ListTestsRequest(agent="clerk"))).tests
    again, [result] = await cases.tried(mesh, "clerk")
    assert (test.agent.passed, again.agent.passed, await cases.results(mesh, test) != []) == (1, 1, True), result
    rollout = (await mesh.agents.GetAgent(agents_pb2.GetAgentRequest(name="clerk"))).rollout
    assert (rollout.stable_version, rollout.version, rollout.percent) == (1, 2, 10)

    heard, last_request = {}, {}
    for case, kind in WAITS.items():
        [run] = await found(labels={"case": case})
        [wait] = await runs.open_waits(bea, run)
        assert message_pb2.WaitKind.Name(wait.kind) == f"WAIT_KIND_{kind}"
        match kind:
            case "TIMER":
                await runs.steer(bea, run, "Wake up.")
            case "EVENT":
                await runs.send_event(bea, run, "paid", {"euros": 7})
            case "APPROVAL":
                assert (wait.approval.kind == run_pb2.APPROVAL_KIND_UNKNOWN_OUTCOME) == (case == "unknown")
                await runs.decide(bea, wait, "ALREADY_DONE" if case == "unknown" else "APPROVE", note="As noted.")
            case _:
                await runs.answer(bea, wait, "a-new-token" if kind == "SIGN_IN" else "red")
        events = await runs.all_events(bea, run)
        run = events[-1].run_finished.run
        assert (runs.state(run), runs.has_no_gaps(events)) == ("SUCCEEDED", True), (case, run.error)
        assert bool(runs.of_kind(events, "context_compacted")) == (case == "compacted")
        heard[case], last_request[case] = run.output, provider.requests[-1]

    wanted = dict.fromkeys(WAITS, "red") | dict.fromkeys(["sign-in", "token", "connection"], "Found.")
    wanted |= {"timer": "Wake up.", "event": '"euros":7', "early event": '"euros":5'}
    wanted |= {"approval": "task_", "unknown": "As noted."}
    assert {case: output for case, output in heard.items() if wanted[case] not in output.replace('": ', '":')} == {}
    assert base64.b64encode(PICTURE).decode() in json.dumps(last_request["attachment"])
    assert facts_in(last_request["compacted"]) == facts_of(PAGES)
    # No page is read again and nothing is paid again. The issuer is new, so only the recording has the third token.
    assert [request.path for request in endpoint.received] == ["/orders", "/orders", "/files"]
    *callers, connected = tokens_sent(endpoint)
    assert (sorted(callers), connected[:3]) == (["a-new-token", "the-sealed-token"], "at-")

"""Nobody sees or changes another's data, by any RPC.

One set of requests names all that an owner has. A stranger's reads must come out the same before and after the owner
has it, and the owner's the same before and after the stranger has tried every RPC. So that this is never true for
lack of a fitting request, the owner's own reads must show a difference, and each of their other calls must succeed.
"""

import asyncio
import itertools
from collections import defaultdict

import pytest

from runyard.ext import Agent, Extension, Source, SourceDocument, strategy
from runyard.kit.rpc.handlers import access_of
from runyard.v1 import admin_pb2, agents_pb2, memory_pb2, retrieval_pb2, run_pb2, tool_pb2
from runyard.v1.access_pb2 import ACCESS_MESH, ACCESS_PROOF
from tests.api.walk import ALLOWED, METHODS, attempt, filled
from tests.credentials.issuer import StrictIssuer
from tests.support.cases import keep, tried
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.provider import Turn, call
from tests.support.runs import apply, create, decide, finished, get, pending, reaches

READS = ("Get", "List", "Search", "Export", "Watch", "Wait", "Diff")
# They take and give nothing that a caller has stored.
IMPERSONAL = {"WhoAmI", "RotateDataKey", "Generate", "EstimateCall", "Embed", "Rerank", "ListModels"}
IMPERSONAL |= {"ListTools", "SearchTools"}
# Within a tenant, all see its agents, and a reviewer its approvals. An author edits its agents.
AGENT_READS = {"ListAgents", "GetAgent", "ListAgentVersions", "DiffAgents"}
REVIEWING = {"ListApprovals", "GetApprovalBackground", "DecideApproval"}
AUTHORING = {
    *("Apply", "SaveDraft", "DeleteDraft", "PublishAgent", "RollBackAgent", "RollOutAgent"),
    *("ValidateAgent", "DuplicateAgent", "ArchiveAgent"),
}
# What these take away, others need, so they come last and in this order.
LAST = ("Steer", "Cancel", "Archive", "DeleteDocument", "Delete", "Revoke", "Erase")

# By the name of a field. A request is made for each combination. A label stands for the id of what it names.
LABELS = ("done", "waiting", "card", "question", "memory", "key", "case", "test", "callback")
CHOICES = {
    "id": [*LABELS[:-1], "chat"],
    "callback_url": ["callback"],
    "run_id": ["done", "waiting", None],
    "name": ["a.md", "desk", "draft", "yearly"],
    "user": ["ann", None],
    "tenant": ["acme", None],
}
VALUES = {
    **dict.fromkeys(["query", "input", "text", "title", "notes"], "fact"),
    **dict.fromkeys(["header", "agents"], True),
    **dict.fromkeys(["version", "decision"], 1),
    **dict.fromkeys(["before", "after"], "desk"),
    "collection": "notes",
    "conversation_id": "chat",
    "new_name": "copy",
    "source": "shelf",
    "credential": "shop",
    "data": b"fact",
    "answer_json": '"fact"',
}
SPECIAL = {
    "CallTool": {"tool": "memory_search", "arguments_json": '{"query": "fact"}'},
    "SaveDraft": {"agent": True, "name": "another"},
    "ValidateAgent": {"agent": True, "name": "desk"},
    "DeleteDraft": {"name": "spare"},
    "RenewTriggerSecret": {"name": "hook"},
    "GetModelRequest": {"step": "1"},
    "RateRun": {"rating": 2, "comment": "fact"},
    "Apply": {"name": "desk"},
    "StartTest": {"agent": "quiz"},
    "RollOutAgent": {"name": "quiz", "percent": 20},
    "ListAgents": {"query": None},
    "ListAuditEvents": {"query": None},
    "IngestDocument": {"name": "a.md"},
    "UploadDocument": {"name": "a.md"},
}


@strategy
async def report(run):
    run.emit("report", run_pb2.Artifact(name="a.md", text="SECRET report"))
    return (await run.model("1", await run.context())).text


async def shelf(tenant):
    yield SourceDocument("b.md", "fact")


def model(body):
    if not any(tool["function"]["name"] == "ask_user" for tool in body.get("tools", ())):
        return "SECRET answer" if "SECRET" in str(body) else "ok"
    if "only a task" in str(body):
        return "Filed." if body["messages"][-1]["role"] == "tool" else call("task_create", title="SECRET task")
    return Turn(calls=[("task_create", {"title": "SECRET task"}), ("ask_user", {"question": "SECRET question"})])


def requests_for(method, ids):
    """The messages of each request, with the choices that made it."""
    own = method.input_type.fields_by_name
    names = {*own, *(own["header"].message_type.fields_by_name if "header" in own else ())}
    special = SPECIAL.get(method.name, {})
    varied = [name for name in CHOICES if name in names and name not in special]
    for chosen in itertools.product(*(CHOICES[name] for name in varied)):
        values = VALUES | special | {name: ids.get(each, each) for name, each in zip(varied, chosen, strict=True)}

        def choose(field, values=values):
            value = values.get(field.name)
            nested = field.containing_type not in (method.input_type, getattr(own.get("header"), "message_type", None))
            return None if nested and field.name != "name" else value

        request = filled(method.input_type, choose)
        if method.client_streaming:
            yield chosen, [type(request)(header=filled(own["header"].message_type, choose)), request]
        else:
            yield chosen, [request]


async def walk(stubs, methods, ids):
    """By method and choices: the status, and the reply with labels in place of ids."""
    answers = defaultdict(dict)
    for method in methods:
        made = dict(requests_for(method, ids))
        replies = await asyncio.gather(*(attempt(stubs, method, *messages) for messages in made.values()))
        for chosen, (status, reply) in zip(made, replies, strict=True):
            assert status not in ("UNAUTHENTICATED", "INTERNAL", "UNKNOWN"), (method.name, reply)
            for label, real in ids.items():
                reply = reply.replace(real.encode(), label.encode())
            answers[method.name][chosen] = status, reply
    return answers


async def stock(admin, ann, issuer):
    """Gives ann one of everything, and her tenant too."""
    await apply(admin, name="desk", instructions="SECRET", tools=["task_create", "ask_user"])
    trigger = {"name": "yearly", "agent": "assistant", "input": "SECRET", "schedule": {"cron": "0 0 29 2 *"}}
    await admin.agents.Apply(
        agents_pb2.ApplyRequest(triggers=[trigger, {"name": "hook", "agent": "assistant", "webhook": {}}])
    )
    for name in ("draft", "spare"):
        await admin.agents.SaveDraft(agents_pb2.SaveDraftRequest(agent={"name": name, "instructions": "SECRET"}))
    key = await admin.admin.CreateApiKey(admin_pb2.CreateApiKeyRequest(user="spare", name="SECRET"))
    done = await finished(ann, await create(ann, "SECRET fact", agent="report", conversation_id="chat"))
    # Only an admin can save a member's run as a case.
    case = await keep(admin, done, name="SECRET case")
    for percent in (None, 10):
        quiz = {"name": "quiz", "description": str(percent), "examples": [{"input": "fact"}]}
        await admin.agents.Apply(agents_pb2.ApplyRequest(agents=[quiz], percent=percent))
    test, _ = await tried(ann, "quiz")
    filing = await create(ann, "only a task", agent="desk")
    await decide(ann, *await pending(ann, filing))
    await finished(ann, filing)
    waiting = await create(ann, "SECRET fact", agent="desk")
    [card] = await pending(ann, waiting)
    await reaches(ann, waiting, "WAITING")
    [question] = (wait for wait in (await get(ann, waiting)).waits if wait.id != card.id)
    memory = await ann.memory.SaveMemory(memory_pb2.SaveMemoryRequest(text="SECRET fact"))
    header = {"collection": "notes", "name": "a.md"}
    await ann.retrieval.IngestDocument(retrieval_pb2.IngestDocumentRequest(header=header, data=b"SECRET fact"))
    await issuer.sign_in(ann)
    unfinished = issuer.consent((await ann.tool.StartSignIn(tool_pb2.StartSignInRequest(credential="shop"))).url)
    ids = (each.id for each in (done, waiting, card, question, memory, key.key, case, test))
    return dict(zip(LABELS, (*ids, unfinished), strict=True))


def in_order(methods):
    return sorted(methods, key=lambda method: next((n for n, s in enumerate(LAST) if method.name.startswith(s)), -1))


@pytest.mark.parametrize(("role", "stores"), [("member", "sqlite"), ("admin", "postgres")], indirect=["stores"])
async def test_no_rpc_shows_or_changes_what_is_anothers(start_mesh, provider, stores, role):
    """A member is set against her colleagues, and an admin against another tenant's admin of the same name."""
    sources = [Source("shelf", shelf, tenants=["*"])]
    extension = Extension(
        "reports", strategies=[report], agents=[Agent(name="report", strategy="report")], sources=sources
    )
    provider.script = model
    async with ScriptedEmbeddings() as embeddings, StrictIssuer() as issuer:
        settings = embeddings.settings(**provider.settings, credentials={"shop": issuer.client(kind="oauth")})
        settings["tools"] = {"http": [issuer.tool(credential="shop", tenants=["*"])]}
        mesh = await start_mesh(**settings, **stores, extensions=[extension])
        admin = await mesh.user("boss", "admin", "acme")
        if role == "admin":
            ann, shared = admin.acting_for("ann"), set()
            strangers = [((await mesh.user("eve", "admin", "other")).acting_for("ann"), set())]
        else:
            ann, shared = await mesh.user("ann", "member", "acme"), AGENT_READS
            strangers = [
                (await mesh.user("bob", "member", "acme"), set()),
                (await mesh.user("rae", "reviewer", "acme"), REVIEWING),
                (await mesh.user("ci", "author", "acme"), AUTHORING),
                ((await mesh.user("backend", "service", "acme")).acting_for("cy"), set()),
            ]
        public = (method for method in METHODS if access_of(method) not in (ACCESS_MESH, ACCESS_PROOF))
        methods = in_order(method for method in public if method.name not in IMPERSONAL | shared)
        reads = [method for method in methods if method.name.startswith(READS)]
        changes = [method for method in methods if method not in reads]

        no_ids = {label: f"{label}_unknown" for label in LABELS}
        at_first, *views = [await walk(stubs, reads, no_ids) for stubs in (ann, *(each for each, _ in strangers))]
        ids = await stock(admin, ann, issuer)
        holdings = await walk(ann, reads, ids)
        for (stranger, allowed), before in zip(strangers, views, strict=True):
            after = await walk(stranger, reads, ids)
            assert {name for name in after if after[name] != before[name]} == allowed & set(after)

        provider.received.clear()
        for stranger, allowed in strangers:
            for name, answers in (await walk(stranger, [m for m in changes if m.name not in allowed], ids)).items():
                for chosen, (status, reply) in answers.items():
                    assert b"SECRET" not in reply, (name, chosen)
                    assert status != "OK" or name == "CallTool" or not set(chosen) & set(LABELS), (name, chosen)
        assert provider.requests and "SECRET" not in str(provider.requests)
        assert await walk(ann, reads, ids) == holdings

        hers = {method.name for method in methods if role in ALLOWED[access_of(method)]}
        idle = {name for name in holdings if holdings[name] == at_first[name]}
        for name, answers in (await walk(ann, changes, ids)).items():
            idle |= set() if any(status == "OK" for status, _ in answers.values()) else {name}
        assert idle & hers == set(), "no request reaches the owner's data: add to stock(), CHOICES or VALUES"

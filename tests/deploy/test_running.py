"""The rendered chart, as local processes on real PostgreSQL and Redis."""

import asyncio
import itertools
import re
import subprocess
from contextlib import AsyncExitStack, closing, suppress
from types import SimpleNamespace

import httpx2
import pytest

from runyard.mesh import SERVICES
from tests.deploy.certificates import write_certificates
from tests.deploy.chart import ACCEPT_NEW_SECRET, PRODUCTION, SIGN_WITH_NEW_SECRET, Release
from tests.deploy.pods import Node
from tests.support.collector import Collector
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import eventually
from tests.support.provider import ScriptedProvider, Turn, call
from tests.support.servers import ROOT, tool

pytestmark = pytest.mark.timeout(400)
CALLERS = 4


@pytest.fixture(scope="module")
async def site(postgres, redis, tmp_path_factory):
    async with AsyncExitStack() as stack:
        model, embeddings, shop = [
            await stack.enter_async_context(each()) for each in (ScriptedProvider, ScriptedEmbeddings, ToolEndpoint)
        ]
        collector = await stack.enter_async_context(Collector())
        config = model.settings | embeddings.settings(providers=model.settings["providers"])
        config["providers"] = {name: entry | {"api_key": "${MODEL_KEY}"} for name, entry in config["providers"].items()}
        config["tools"] = {"http": [shop.tool("refund", approval="none")]}
        redis.flush()
        values = {
            "config": config,
            "tls": {"allowPlaintext": True},
            "secrets": {
                "values": {"DATABASE_URL": postgres.new_database(), "REDIS_URL": redis.url, "MODEL_KEY": "key"}
            },
            "defaults": {"env": collector.env},
        }
        # The second set of pods is the second step of rotating the mesh secret.
        releases = Release(values, ACCEPT_NEW_SECRET), Release(values, SIGN_WITH_NEW_SECRET)
        node = Node(tmp_path_factory.mktemp("node"), {"mesh": {"old": "o" * 32, "new": "n" * 32}})
        stack.callback(node.close)
        old, new = ({service: node.pod(release, service) for service in SERVICES} for release in releases)
        node.addresses = {f"runyard-{name}:50051": f"{old[name].grpc},{new[name].grpc}" for name in SERVICES}
        await node.pod(releases[0], "migrate", "Job").start().completed()
        await asyncio.gather(*(pod.start().ready() for pod in old.values()))
        headers = {"authorization": f"Bearer {node.secrets['runyard-secrets']['ADMIN_KEY']}"}
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=150))
        site = SimpleNamespace(release=releases[0], node=node, pods=old, next_pods=new, http=http)
        site.model, site.shop, site.collector = model, shop, collector
        agent = {"name": "desk", "tools": ["refund", "document_search", "memory_search"]}
        document = {"header": {"collection": "policies", "name": "a.txt"}, "data": "UmVmdW5kcyB0YWtlIGEgd2Vlay4="}
        await rpc(site, "AgentService/Apply", {"agents": [agent]})
        await rpc(site, "RetrievalService/IngestDocument", document)
        await rpc(site, "MemoryService/SaveMemory", {"text": "Refunds go to my card."})
        yield site


async def rpc(site, method, request):
    response = await site.http.post(f"http://{site.pods['gateway'].http}/runyard.v1.{method}", json=request)
    assert response.is_success, response.text
    return response.json()


async def ask(site, request_id, **context):
    """Asks as a careful caller does behind a load balancer: again, with the same key, until there is an answer."""
    request = {"input": {"content": "Refunds?"}, "options": {"agents": {"allowedAgents": ["desk"]}, "context": context}}
    while True:
        url = f"http://{site.pods['gateway'].http}/api/v1/orchestrate"
        with suppress(httpx2.TransportError):
            response = await site.http.post(url, json=request, headers={"idempotency-key": request_id})
            assert response.json().get("status") != "waiting", "a write's outcome is unknown"
            if response.status_code not in (202, 503):
                assert response.is_success, response.text
                return response.json()


async def test_a_run_finishes_along_edges_that_the_policies_allow(site):
    searches = [(name, {"query": "refunds"}) for name in ("document_search", "memory_search")]
    site.model.by_turn(Turn(calls=searches), call("refund"), "Done.")
    answer = await ask(site, "traced", useRag=True, useMemory=True)
    assert answer["message"]["content"] == "Done."
    trace_id = (await rpc(site, "OrchestratorService/GetRun", {"id": answer["runId"]}))["traceId"]
    assert trace_id in site.shop.received[-1].headers["traceparent"]
    allowed = {pair for pair in itertools.permutations(SERVICES, 2) if site.release.allows(*pair, 50051)}
    expected = {(source, target) for source, target in allowed if source != "gateway" or target == "orchestrator"}
    # Only deleting or unsharing a collection takes this edge.
    expected.remove(("retrieval", "orchestrator"))
    await eventually(lambda: site.collector.edges(trace_id) >= expected)
    assert site.collector.edges(trace_id) == expected
    assert site.release.allows("router", None, site.model.port)
    assert site.release.allows("tool", None, site.shop.port)


async def test_every_metric_of_the_alerts_and_the_dashboard_exists(site):
    site.model.by_turn(call("refund"), "Done.")
    await ask(site, "measured")
    pages = [(await site.http.get(f"http://{pod.http}/metrics")).text for pod in site.pods.values()]
    served = set(re.findall(r"^runyard_\w+", "".join(pages), re.M))
    files = [*(ROOT / "deploy/monitoring").iterdir(), ROOT / "docs/deployment.md"]
    named = {name for file in files for name in re.findall(r"runyard_\w+", file.read_text())}
    assert len(named) > 10
    assert named - served == set()
    for page in pages:
        checked = subprocess.run([tool("promtool"), "check", "metrics"], input=page, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stderr


async def test_helms_test_pod_makes_a_run(site):
    site.model.by_turn("Hello to all of you.")
    assert "Hello to all of you." in await site.node.pod(site.release, "test", "Pod").start().completed()


async def test_a_rolling_restart_under_load_fails_no_run(site):
    site.model.by_turn(Turn(["One ", "moment."], [("refund", {})], pace=0.1), Turn(["Do", "ne."], pace=0.1))
    site.shop.received.clear()
    answers, numbers, rolled = [], itertools.count(), asyncio.Event()

    async def keep_asking():
        while not rolled.is_set():
            answers.append(await ask(site, f"load-{next(numbers)}", useRag=True))
        answers.append(await ask(site, f"load-{next(numbers)}", useRag=True))

    async def replace(service):
        await site.next_pods[service].start().ready()
        old, site.pods[service] = site.pods[service], site.next_pods[service]
        await old.stop()

    async with asyncio.TaskGroup() as load:
        for _ in range(CALLERS):
            load.create_task(keep_asking())
        await asyncio.gather(*map(replace, SERVICES))
        rolled.set()
    assert {answer["message"]["content"] for answer in answers} == {"Done."}
    assert list(site.shop.counts.values()) == [1] * len(answers)
    assert await rpc(site, "OrchestratorService/ListRuns", {"state": "RUN_STATE_FAILED"}) == {}
    assert [pod.log for pod in site.node.pods if pod.process and "Traceback" in pod.log] == []


async def test_the_probes_pass_under_mutual_tls(tmp_path):
    files = {file.name: file.read_text() for file in write_certificates(tmp_path / "issued").values()}
    with closing(Node(tmp_path, {"runyard-tls": files})) as node:
        pod = node.pod(Release(PRODUCTION, {"tls": {"mutual": True}, "defaults": {"env": {}}}), "gateway").start()
        await pod.ready()
        with pytest.raises(httpx2.TransportError):
            httpx2.get(f"https://{pod.http}/readyz", verify=False)

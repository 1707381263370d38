"""Real Helm on a real API server. This test is the kubelet, and runs what it finds there as local processes."""

import asyncio
import json
import re
from contextlib import closing

import pytest

from runyard.mesh import SERVICES
from tests.deploy.chart import Release
from tests.deploy.pods import Node
from tests.deploy.test_kubernetes import FINISHED, JOBS, MERGE, api  # noqa: F401
from tests.stored.conftest import released  # noqa: F401
from tests.support.endpoint import ToolEndpoint
from tests.support.provider import call, steps_taken
from tests.support.servers import ROOT

pytestmark = pytest.mark.timeout(400)
EXAMPLE = "upgrade"
KINDS = {"Secret": "/api/v1", "ConfigMap": "/api/v1", "Deployment": "/apis/apps/v1", "Job": "/apis/batch/v1"}


def model(body):
    order = int(re.search(r"order (\d)", body["messages"][-1 - 2 * steps_taken(body)]["content"])[1])
    return [call("cancel_order", order=order), call("refund", order=order), f"Order {order} is settled."][
        steps_taken(body)
    ]


class Installed(Release):
    def __init__(self, objects):
        self.objects = objects


class Kubelet:
    def __init__(self, api, node, reader):  # noqa: F811
        self._api, self._node, self._reader = api, node, reader
        self.pods, self.job_logs = {}, []

    async def _installed(self):
        # So that pods get the Secrets as they are now.
        self._node.secrets.clear()
        objects = {}
        for kind, group in reversed(KINDS.items()):
            listed = await self._api.get(f"{group}/namespaces/default/{kind.lower()}s")
            objects |= {(kind, each["metadata"]["name"]): each for each in listed.json()["items"]}
        return Installed(objects)

    async def follow(self, helm):
        """Runs the migration that Helm waits for, and then rolls the pods."""
        helm = asyncio.create_task(helm)
        while not (await self._api.get(JOBS)).json()["items"]:
            assert not (await asyncio.wait([helm], timeout=0.2))[0], helm.result()
        self.job_logs.append(await self._node.pod(await self._installed(), "migrate", "Job").start().completed())
        await self._api.patch(f"{JOBS}/runyard-migrate/status", json={"status": FINISHED[JOBS]}, headers=MERGE)
        await helm

        release, old = await self._installed(), self.pods
        self.pods = {service: self._node.pod(release, service) for service in SERVICES}
        for service in SERVICES:
            behind = [pods[service].grpc for pods in (old, self.pods) if pods]
            self._node.addresses[f"runyard-{service}:50051"] = ",".join(behind)
        await asyncio.gather(*(pod.start().ready() for pod in self.pods.values()))
        await asyncio.gather(*(pod.stop() for pod in old.values()))
        gateway, orchestrator = self.pods["gateway"].http, self.pods["orchestrator"].grpc
        await self._reader.type(f"export RUNYARD_URL=http://{gateway} RUNYARD_SERVER={orchestrator}")


async def test_waiting_runs_finish_on_the_new_release(released, api, cluster, reader, provider, tmp_path):  # noqa: F811
    config = provider.settings
    config["providers"]["mock"]["api_key"] = "${MODEL_KEY}"
    secrets = {"DATABASE_URL": cluster["database_url"], "REDIS_URL": cluster["redis_url"], "MODEL_KEY": "key"}
    site = {"config": config, "tls": {"allowPlaintext": True}, "secrets": {"values": secrets}}
    (tmp_path / "site.yaml").write_text(json.dumps(site))
    await reader.type(f"export SOURCE='{ROOT}' DATABASE_URL={cluster['database_url']} HOME=$PWD KUBECONFIG=kubeconfig")

    async with ToolEndpoint() as shop:

        def writes():
            return sorted((request.path, request.json["order"]) for request in shop.received)

        with closing(Node(tmp_path, {})) as node:
            node.images["runyard:0.1.0"], node.addresses["shop:8000"] = released, f"127.0.0.1:{shop.port}"
            kubelet = Kubelet(api, node, reader)
            await kubelet.follow(reader.step())
            waiting = re.findall(r"apr_\w+", await reader.step())
            assert writes() == [("/cancel", order) for order in (1, 2, 3)]

            await kubelet.follow(reader.step())
            assert ["0002" in log for log in kubelet.job_logs] == [False, True]
            assert "COPY public.runs" in (tmp_path / "backup.sql").read_text()
            assert node.secrets["runyard-generated"]["MESH_SECRET"] == (tmp_path / "backup.secret").read_text()

            said = await reader.step()
            assert sorted(re.findall(r"(apr_\w+): approve", said)) == sorted(set(waiting))
            assert sorted(re.findall(r"Order (\d) is settled", said)) == ["1", "2", "3"]
            assert writes() == [(path, order) for path in ("/cancel", "/refund") for order in (1, 2, 3)]
            assert (len(provider.requests), reader.steps) == (9, [])
            assert [pod.log for pod in kubelet.pods.values() if "Traceback" in pod.log] == []

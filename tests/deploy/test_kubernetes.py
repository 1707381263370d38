"""The manual's Helm commands, against a real API server. No pod runs, so the test reports hooks as finished."""

import asyncio
import json
import os
import secrets
import ssl
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import pytest

from tests.deploy.certificates import write_certificates
from tests.support.mesh import eventually
from tests.support.pages import blocks
from tests.support.servers import ROOT, free_port, tool

JOBS, PODS = "/apis/batch/v1/namespaces/default/jobs", "/api/v1/namespaces/default/pods"
TIME = "2026-01-01T00:00:00Z"
CONDITIONS = [{"type": name, "status": "True"} for name in ("SuccessCriteriaMet", "Complete")]
FINISHED = {
    JOBS: {"succeeded": 1, "startTime": TIME, "completionTime": TIME, "conditions": CONDITIONS},
    PODS: {"phase": "Succeeded"},
}
MERGE = {"content-type": "application/merge-patch+json"}
SERVICE_MONITORS = {
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


@pytest.fixture
async def api(tmp_path):
    tls, token, port = write_certificates(tmp_path), secrets.token_hex(), free_port()
    url, etcd, peer = f"https://127.0.0.1:{port}", *(f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (tmp_path / "tokens.csv").write_text(f"{token},admin,1,system:masters\n{token}-ann,ann,2\n{token}-bob,bob,3\n")
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": "ca.crt"}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (tmp_path / "kubeconfig").touch(0o600)
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    servers = {
        tool("etcd"): f"""--listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer}
            --initial-advertise-peer-urls={peer} --initial-cluster=default={peer} --unsafe-no-fsync""",
        tool("kube-apiserver"): f"""--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={port} --endpoint-reconciler-type=none --tls-cert-file=tls.crt --tls-private-key-file=tls.key
            --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer={url}
            --service-account-key-file=tls.crt --service-account-signing-key-file=tls.key
            --service-cluster-ip-range=10.0.0.0/24""",
    }
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(tls["ca_file"])
    with ExitStack() as stack, (tmp_path / "servers.log").open("w") as log:
        for program, options in servers.items():
            process = subprocess.Popen([program, *options.split()], cwd=tmp_path, stdout=log, stderr=log)
            stack.callback(stack.enter_context(process).kill)
        headers = {"authorization": f"Bearer {token}"}
        async with httpx2.AsyncClient(base_url=url, verify=trust, headers=headers, timeout=60) as client:

            async def ready():
                assert process.poll() is None, Path(log.name).read_text()[-2000:]
                with suppress(httpx2.TransportError):
                    return all(
                        [(await client.get(path)).is_success for path in ("/readyz", "/api/v1/namespaces/default")]
                    )

            await eventually(ready, 120)
            labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("warn", "enforce")}
            for response in (
                await client.patch("/api/v1/namespaces/default", json={"metadata": {"labels": labels}}, headers=MERGE),
                await client.post("/api/v1/namespaces/default/serviceaccounts", json={"metadata": {"name": "default"}}),
                await client.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=SERVICE_MONITORS),
            ):
                response.raise_for_status()
            yield client


async def test_install_upgrade_and_roll_back(api, tmp_path):
    (tmp_path / "helm").symlink_to(ROOT / "helm")
    (tmp_path / "production.yaml").write_text(blocks("deployment.md", "yaml")[0])
    path = f"{Path(tool('helm')).parent}{os.pathsep}{os.environ['PATH']}"
    env = {"PATH": path, "HOME": str(tmp_path), "KUBECONFIG": str(tmp_path / "kubeconfig")}
    hooks = set()

    async def shell(script):
        running = asyncio.create_task(
            asyncio.to_thread(
                subprocess.run, ["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True
            )
        )
        while not (await asyncio.wait([running], timeout=0.2))[0]:
            for kind, status in FINISHED.items():
                for name in (each["metadata"]["name"] for each in (await api.get(kind)).json()["items"]):
                    hooks.add(name)
                    await api.patch(f"{kind}/{name}/status", json={"status": status}, headers=MERGE)
        # A pod security warning would be on stderr.
        assert (running.result().returncode, running.result().stderr) == (0, "")
        return running.result().stdout

    async def read(path):
        return (await api.get(path.format("namespaces/default"))).raise_for_status().json()

    trial, production, _, rollback = blocks("deployment.md", "sh")
    notes = await shell(trial)
    generated = (await read("/api/v1/{}/secrets/trial-runyard-secrets"))["data"]
    assert len(await shell(next(line for line in notes.splitlines() if "get secret" in line))) == 43
    await shell("helm upgrade trial helm/runyard --reuse-values --set config.log_level=debug")
    assert (await read("/api/v1/{}/secrets/trial-runyard-secrets"))["data"] == generated
    mesh = (await read("/api/v1/{}/secrets/trial-runyard-generated"))["data"]
    assert mesh == {"MESH_SECRET": generated["MESH_SECRET"]}
    # A tool that only renders the chart cannot replace the secret that opens the stored data.
    rendered = "helm template trial helm/runyard -f helm/runyard/values-trial.yaml -s templates/secret.yaml"
    assert "immutable" in await shell(f"{rendered} | kubectl replace -f - 2>&1 || true")
    await shell("helm upgrade trial helm/runyard --reuse-values --force-conflicts")
    assert (await read("/api/v1/{}/secrets/trial-runyard-generated"))["data"] == mesh

    await shell(production)
    before = (await read("/apis/apps/v1/{}/deployments/runyard-router"))["spec"]
    await shell(production.strip() + " --set tls.mutual=true")
    assert (await read("/apis/apps/v1/{}/deployments/runyard-router"))["spec"] != before
    await shell(rollback)
    assert (await read("/apis/apps/v1/{}/deployments/runyard-router"))["spec"] == before
    assert hooks == {"trial-runyard-test", "trial-runyard-migrate", "runyard-migrate"}

"""What is under deploy/."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import botocore.session
import httpx2
import pytest
from botocore.validate import validate_parameters
from ruamel.yaml import YAML

from runyard.kit.settings import load_settings
from runyard.mesh import SERVICES
from tests.deploy.chart import PRODUCTION
from tests.support.mesh import eventually
from tests.support.pages import blocks
from tests.support.servers import ROOT, free_port, tool, wait_for_port

DEPLOY = ROOT / "deploy"
ALERTS = DEPLOY / "monitoring/alerts.yaml"
BIN = str(Path(sys.executable).parent)


def run(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.timeout(600)
async def test_the_dockerfiles_steps_give_a_server_that_starts(tmp_path):
    assert run(tool("hadolint"), DEPLOY / "Dockerfile") == ""
    _, build, image = re.split("^FROM .*", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""), flags=re.M)
    source = tmp_path / "src"
    for *names, target in map(str.split, re.findall("^COPY (.*)", build, re.M)):
        for name in names:
            assert f"!{name}\n" in (DEPLOY / "Dockerfile.dockerignore").read_text()
            (source / target).mkdir(parents=True, exist_ok=True)
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, source / target, dirs_exist_ok=True, ignore=lambda *_: ["__pycache__"])
            else:
                shutil.copy(ROOT / name, source / target)
    for step in re.findall("^RUN (.*)", build, re.M):
        env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        run("sh", "-c", step.replace("/opt/", f"{tmp_path}/"), cwd=source, env=env)
    shutil.rmtree(source)

    port = free_port()
    env = {"PATH": f"{tmp_path}/runyard/bin", "HOME": str(tmp_path), "RUNYARD_DATA_DIR": str(tmp_path / "data")}
    env |= {"RUNYARD_GRPC__LISTEN": "127.0.0.1:0", "RUNYARD_HTTP__LISTEN": f"127.0.0.1:{port}"}
    with subprocess.Popen(json.loads(re.search("^CMD (.*)", image, re.M)[1]), env=env, cwd=tmp_path) as server:
        try:
            wait_for_port(port, server)
            with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http:
                await eventually(lambda: http.get("/readyz").is_success, 120)
                assert "<script" in http.get("/").text
        finally:
            server.kill()
    shutil.rmtree(tmp_path / "runyard")


def test_compose_is_valid_and_keeps_keys_to_the_router(monkeypatch):
    command = [tool("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format", "json"]
    services = json.loads(run(*command, env={"OPENAI_API_KEY": "model-key"}))["services"]
    assert [name for name, service in services.items() if "model-key" in str(service)] == ["router"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    for name in SERVICES:
        with monkeypatch.context() as patch:
            for variable, value in services[name]["environment"].items():
                patch.setenv(variable, value or "")
            settings = load_settings()
        assert (settings.database_url is None, settings.peers.router) == (name == "gateway", "router:50051")


def test_the_alerts_and_the_dashboards_queries_are_valid_and_explained(tmp_path):
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", target["expr"]) for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "queries.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    run(tool("promtool"), "check", "rules", ALERTS, tmp_path / "queries.yaml")
    explained = re.findall(r"^\| `(Runyard\w+)` \|", (ROOT / "docs/deployment.md").read_text(), re.M)
    assert explained == [rule["alert"] for rule in YAML(typ="safe").load(ALERTS)["groups"][0]["rules"]]


@pytest.fixture
def ecs(tmp_path):
    (tmp_path / "deploy").symlink_to(DEPLOY)

    def generate(config, encoding="utf-8"):
        (tmp_path / "runyard.yaml").write_text(config, encoding)
        command, env = blocks("deployment.md", "sh")[2], {"PATH": BIN, "SHOP_KEY": "shop-secret"}
        return subprocess.run(["/bin/sh", "-c", command], cwd=tmp_path, env=env, capture_output=True, text=True)

    return generate


def test_ecs_tasks_fit_the_api_and_only_refer_to_secrets(ecs, tmp_path, monkeypatch):
    assert ecs(json.dumps(PRODUCTION["config"] | {"tls": {"allow_plaintext": True}}), "utf-16").stderr == ""
    shape = (
        botocore.session.get_session().get_service_model("ecs").operation_model("RegisterTaskDefinition").input_shape
    )
    holders = {}
    for service in SERVICES:
        text = (tmp_path / f"ecs/{service}.json").read_text()
        validate_parameters(json.loads(text), shape)
        assert "shop-secret" not in text
        [container] = json.loads(text)["containerDefinitions"]
        (tmp_path / "task.yaml").write_text(container["environment"][0]["value"])
        with monkeypatch.context() as patch:
            for secret in container["secrets"]:
                assert secret["valueFrom"].endswith(f":secret:runyard-AbCdEf:{secret['name']}::")
                holders.setdefault(secret["name"], set()).add(service)
                patch.setenv(secret["name"], "value")
            assert len(load_settings(tmp_path / "task.yaml").tools.http) == (service == "tool")
    assert (holders["SHOP_KEY"], holders["OPENAI_API_KEY"]) == ({"tool"}, {"router"})
    roles = {name: json.loads((tmp_path / f"ecs/{name}.json").read_text()).get("taskRoleArn") for name in SERVICES}
    assert [name for name, role in roles.items() if role] == ["router"]
    assert holders["DATABASE_URL"] == set(SERVICES) - {"gateway"}


def test_ecs_refuses_a_written_secret_without_repeating_it(ecs, tmp_path):
    refusal = ecs("providers: {acme: {api_key: sk-written-out}}\nlimits: {max_step: 1}").stderr
    assert "providers.acme.api_key is a secret" in refusal
    assert "did you mean 'max_steps'" in refusal
    assert ("sk-written-out" in refusal, (tmp_path / "ecs").exists()) == (False, False)
    assert "runyard.yaml:2: found character '\\t'" in ecs("tls:\n\tallow_plaintext: true").stderr

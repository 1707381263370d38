import itertools
import json
import re

import pytest
from ruamel.yaml import YAML

from deploy.chart_schema import values_schema
from runyard.mesh import SERVICES
from tests.deploy.chart import CHART, PRODUCTION, TRIAL, Release, helm_template
from tests.support.servers import ROOT

SHARED = {"ADMIN_KEY", "MESH_SECRET", "DATABASE_URL", "REDIS_URL"}


@pytest.fixture(scope="module")
def production():
    return Release(PRODUCTION)


def test_the_schema_is_fresh():
    assert json.loads((CHART / "values.schema.json").read_text()) == values_schema(), "run `make gen`"


def test_each_pod_gets_only_its_own_secrets(production):
    assert {service: production.secrets_of(service) for service in SERVICES} == {
        "gateway": set(),
        "orchestrator": SHARED,
        "router": SHARED | {"ANTHROPIC_API_KEY"},
        "tool": SHARED | {"SHOP_KEY"},
        "retrieval": SHARED,
        "memory": SHARED,
    }


def test_credentials_and_the_address_for_their_links_reach_the_tool_service():
    config = {"credentials": {"shop": {"kind": "caller"}}, "http": {"public_url": "https://runyard.example.com"}}
    rendered = helm_template(TRIAL, {"config": config}).stdout
    assert (rendered.count("kind: caller"), rendered.count("public_url")) == (1, 2)


def test_every_setting_that_holds_a_secret_has_one_owner():
    settings = values_schema()["properties"]["config"]["properties"]
    owned = [key for each in YAML(typ="safe").load(CHART / "files/services.yaml").values() for key in each["settings"]]
    assert len(owned) == len(set(owned) & set(settings))
    assert {key for key, schema in settings.items() if "'pattern': " in str(schema)} - set(owned) == {"auth"}


def test_the_policies_allow_the_manuals_edges_and_no_others(production):
    table = re.findall(
        rf"^\| ({'|'.join(SERVICES)}) \| ([a-z, ]+) \|$", (ROOT / "docs/deployment.md").read_text(), re.M
    )
    edges = {(source, target) for source, targets in table for target in targets.split(", ")}
    assert {pair for pair in itertools.permutations(SERVICES, 2) if production.allows(*pair, 50051)} == edges
    for port, services in ((8443, {"tool"}), (443, {"tool", "router"}), (4317, set(SERVICES))):
        assert {service for service in SERVICES if production.allows(service, None, port)} == services
    assert not production.allows("gateway", None, 5432)


def test_only_the_services_that_a_change_touches_roll(production):
    def rolled(before, after):
        return {service for service in SERVICES if before.pod(service) != after.pod(service)}

    assert rolled(production, Release(PRODUCTION, {"config": {"model_retries": 1}})) == {"router"}
    assert rolled(*(Release(TRIAL, {"secrets": {"values": {"GROQ_API_KEY": key}}}) for key in "ab")) == {"router"}


def test_a_services_values_override_the_defaults_and_tools_get_their_time_and_their_port():
    slow = {"name": "slow", "url": "https://example.com", "timeout_seconds": 300}
    own = {"replicas": 4, "autoscaling": {"enabled": False}}
    orders = {"name": "orders", "target": "dns:///orders:9001", "method": "shop.Orders/Get"}
    release = Release(TRIAL, {"config": {"tools": {"http": [slow], "grpc": [orders]}}, "services": {"tool": own}})
    assert release.allows("tool", None, 9001)
    assert release.get("Deployment", "tool")["spec"]["replicas"] == 4
    assert ("HorizontalPodAutoscaler", "runyard-tool") not in release.objects
    assert release.pod("tool")["spec"]["terminationGracePeriodSeconds"] > 320


def test_the_orchestrator_can_scale_on_the_queues_age():
    release = Release(TRIAL, {"services": {"orchestrator": {"autoscaling": {"queueAgeSeconds": 5}}}})
    [cpu, age], [same] = (
        release.get("HorizontalPodAutoscaler", name)["spec"]["metrics"] for name in ("orchestrator", "tool")
    )
    assert (cpu, age["pods"]["metric"]["name"]) == (same, "runyard_queue_age_seconds")
    assert age["pods"]["target"] == {"type": "AverageValue", "averageValue": "5"}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ([TRIAL, {"defaults": {"autoscaling": {"queueAgeSeconds": 5}}}], "only the orchestrator"),
        ([PRODUCTION, {"tls": {"secretName": ""}}], "tls.secretName"),
        ([{"tls": {"allowPlaintext": True}}], "secrets.existing.DATABASE_URL"),
        ([TRIAL, {"services": {"ruoter": {}}}], "ruoter"),
        ([TRIAL, {"defaults": {"replica": 3}}], "replica"),
        ([TRIAL, {"config": {"limits": {"max_step": 3}}}], "max_step"),
        ([TRIAL, {"config": {"tools": {"http": [{"name": "a"}]}}}], "url"),
        ([TRIAL, {"config": {"providers": {"a": {"api_key": "written-out"}}}}], "api_key"),
        ([TRIAL, {"config": {"providers": {"a": {"api_key": "${A_KEY}"}}}}], "secrets.values.A_KEY"),
        ([TRIAL, {"secrets": {"values": {"OPENAI_KEY": "x"}}}], "OPENAI_KEY"),
        ([TRIAL, {"secrets": {"values": {"DATABASE_URL": "x"}}}], "trial"),
        ([TRIAL, {"ingress": {"enabled": True}}], "ingress.host"),
        ([TRIAL, {"tls": {"mutual": True}}], "tls.secretName"),
    ],
)
def test_a_missing_or_misspelt_value_is_named(values, named):
    rendered = helm_template(*values)
    assert (rendered.returncode, named in rendered.stderr) == (1, True), rendered.stderr

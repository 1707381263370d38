"""Renders the chart, and reads what it rendered."""

import json
import subprocess

from ruamel.yaml import YAML

from tests.support.pages import blocks
from tests.support.servers import ROOT, tool

CHART = ROOT / "helm" / "runyard"
TRIAL = YAML(typ="safe").load(CHART / "values-trial.yaml")
PRODUCTION, ACCEPT_NEW_SECRET, SIGN_WITH_NEW_SECRET = map(YAML(typ="safe").load, blocks("deployment.md", "yaml"))


def merged(base, *others):
    for other in others:
        both = {key for key in base.keys() & other.keys() if isinstance(other[key], dict) and other[key]}
        base = base | other | {key: merged(base[key], other[key]) for key in both}
    return base


def helm_template(*values):
    command = [tool("helm"), "template", "runyard", CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(merged({}, *values)), capture_output=True, text=True)


class Release:
    def __init__(self, *values):
        rendered = helm_template(*values)
        assert rendered.returncode == 0, rendered.stderr
        objects = filter(None, YAML(typ="safe").load_all(rendered.stdout))
        self.objects = {(each["kind"], each["metadata"]["name"]): each for each in objects}

    def get(self, kind, component):
        return self.objects[kind, f"runyard-{component}"]

    def pod(self, component, kind="Deployment"):
        found = self.get(kind, component)
        return found if kind == "Pod" else found["spec"]["template"]

    def secrets_of(self, service):
        [container] = self.pod(service)["spec"]["containers"]
        return {each["name"] for each in container["env"] if "valueFrom" in each}

    def allows(self, source, target, port):
        """Whether the policies at both ends let one pod reach another. A `target` of None is outside the cluster."""

        def admits(component, direction, peers, other):
            labels = self.pod(other)["metadata"]["labels"].items() if other else {}.items()
            return any(
                {"protocol": "TCP", "port": port} in rule["ports"]
                and (peers not in rule or any(selects(peer, labels) for peer in rule[peers]))
                for rule in self.get("NetworkPolicy", component)["spec"][direction]
            )

        def selects(peer, labels):
            return "podSelector" in peer and peer["podSelector"]["matchLabels"].items() <= labels

        return admits(source, "egress", "to", target) and (not target or admits(target, "ingress", "from", source))

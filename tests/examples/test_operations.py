import json
import re

from tests.support.provider import call, steps_taken
from tests.support.servers import tool

EXAMPLE = "operations"


def model(body):
    """Knows the namespaces, the answer and the outcome only from its tools."""
    wanted = int(re.search(r"to (\d+)", body["messages"][1]["content"])[1])
    results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    match steps_taken(body):
        case 0:
            return call("kube_listAppsV1DeploymentForAllNamespaces", fieldSelector="metadata.name=checkout")
        case 1:
            found = [item["metadata"]["namespace"] for item in json.loads(results[0])["items"]]
            return call("ask_user", question="Which namespace?", options=found)
        case 2:
            change = {"spec": {"replicas": wanted}}
            return call("kube_patchAppsV1NamespacedDeploymentScale", namespace=results[1], name="checkout", body=change)
        case 3:
            return call("sleep", seconds=1)
        case 4:
            return call("kube_readAppsV1NamespacedDeploymentScale", namespace=results[1], name="checkout")
    return f"{results[1]} has {json.loads(results[4])['spec']['replicas']} replicas. {results[2]} {results[3]}"


async def test_each_user_has_their_own_rights_from_their_own_client(reader, provider):
    tool("kube-apiserver")
    await reader.step()

    said = await reader.step()
    assert "Which namespace?\n- production\n- staging" in said
    assert '"namespace":"staging"' in said and '"replicas":10' in said and "for ann" in said
    said = await reader.step()
    assert "staging has 4 replicas. A person changed the arguments" in said and "The sleep is over" in said

    said = await reader.step()
    assert "Which namespace?" in said and "waits for a reviewer's approval" in said
    assert re.search(r'production has 2 replicas.*HTTP 403.*User \\"bob\\" cannot patch', said, re.DOTALL), said

    said = await reader.step()
    assert re.findall(r"(\w+) +checkout +0/(\d+)", said) == [("production", "2"), ("staging", "4")]
    assert not reader.steps

    seen = json.dumps(provider.requests) + (reader.folder / "serve.log").read_text()
    tokens = [(reader.folder / "cluster" / f"{user}.token").read_text().strip() for user in ("ann", "bob")]
    assert (len(provider.requests), [token in seen for token in tokens]) == (12, [False, False])

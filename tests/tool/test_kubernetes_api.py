"""An agent works on a real Kubernetes API server, from that server's own description, with each user's own rights."""

import json

from tests.deploy.test_kubernetes import api  # noqa: F401
from tests.support import runs
from tests.support.provider import call
from tests.tool.calling import error, result, statuses

RBAC = "/apis/rbac.authorization.k8s.io/v1/namespaces/default"


async def test_an_agent_lists_creates_and_deletes(api, start_mesh, provider, tmp_path):  # noqa: F811
    for user, verbs in {"ann": ["list", "create", "delete", "patch"], "bob": ["list"]}.items():
        about, rules = {"metadata": {"name": user}}, [{"apiGroups": [""], "resources": ["configmaps"], "verbs": verbs}]
        binding = {"subjects": [{"kind": "User", "name": user}], "roleRef": {"kind": "Role", "name": user}}
        (await api.post(f"{RBAC}/roles", json=about | {"rules": rules})).raise_for_status()
        (await api.post(f"{RBAC}/rolebindings", json=about | binding)).raise_for_status()
    server = {"spec": str(api.base_url.join("/openapi/v3/api/v1")), "ca_file": tmp_path / "ca.crt", "approval": "none"}
    apis = [server | {"name": "kube", "credential": "kube"}, server | {"name": "x", "ca_file": None}]
    mesh = await start_mesh(**provider.settings, tools={"openapi": apis}, credentials={"kube": {"kind": "caller"}})
    ann, bob = await mesh.user("ann"), await mesh.user("bob")
    anns, bobs = ({"kube": f"{api.headers['authorization']}-{user}".removeprefix("Bearer ")} for user in ("ann", "bob"))
    provider.by_turn("Ready.")
    # The server describes itself only to a user, and the operator has given Runyard no token of its own.
    await ann.run(credentials=anns)
    found = await statuses(mesh)
    assert [name for name, status in found.items() if not status.healthy] == ["x.*"] and len(found) > 200
    assert "certificate" in found["x.*"].problem

    place, menu = {"namespace": "default"}, {"metadata": {"name": "menu"}, "data": {"tea": "3"}}
    provider.by_turn(
        call("tool_search", query="create, list or delete a config map in a namespace"),
        call("kube_createCoreV1NamespacedConfigMap", **place, **menu),
        call("kube_listCoreV1NamespacedConfigMap", **place, fieldSelector="metadata.name=menu"),
        call("kube_deleteCoreV1NamespacedConfigMap", **place, name="menu"),
        "Done.",
    )
    await runs.apply(mesh, name="operator", tools=["kube.*"])
    assert (await ann.run(agent="operator", credentials=anns)).output == "Done."
    _, created, listed, deleted = runs.results_in(provider.requests[-1])
    assert json.loads(created)["data"] == json.loads(listed)["items"][0]["data"] == {"tea": "3"}
    assert json.loads(deleted)["status"] == "Success"

    run = await runs.create(bob, agent="operator", credentials={"kube": "not-a-token"})
    await runs.answer(bob, *await runs.open_waits(bob, run), bobs["kube"])
    await runs.finished(bob, run)
    _, created, listed, deleted = runs.results_in(provider.requests[-1])
    assert all("HTTP 403" in refusal and "bob" in refusal for refusal in (created, deleted))
    assert json.loads(listed)["items"] == []

    peer, named = mesh.peer(), place | {"name": "menu"}
    await result(peer, "kube.createCoreV1NamespacedConfigMap", place | menu, tokens=anns)
    await result(
        peer, "kube.patchCoreV1NamespacedConfigMap", named | {"body": {"data": {"tea": None, "cake": "4"}}}, tokens=anns
    )
    assert '"data":{"cake":"4"}' in await result(peer, "kube.listCoreV1NamespacedConfigMap", place, tokens=bobs)
    assert "another operation" in await error(peer, "kube.deleteCoreV1Namespace", {"name": "default/configmaps/menu"})

"""An agent works on a real Kubernetes API server, from that server's own description."""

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
    apis = [
        server | {"name": user, "headers": {"Authorization": f"{api.headers['authorization']}-{user}"}}
        for user in ("ann", "bob")
    ]
    mesh = await start_mesh(**provider.settings, tools={"openapi": [*apis, apis[0] | {"name": "x", "ca_file": None}]})
    found = await statuses(mesh)
    assert [name for name, status in found.items() if not status.healthy] == ["x.*"] and len(found) > 400
    assert "certificate" in found["x.*"].problem

    place, menu = {"namespace": "default"}, {"metadata": {"name": "menu"}, "data": {"tea": "3"}}
    provider.by_turn(
        call("tool_search", query="create, list or delete a config map in a namespace"),
        call("ann_createCoreV1NamespacedConfigMap", **place, **menu),
        call("ann_listCoreV1NamespacedConfigMap", **place, fieldSelector="metadata.name=menu"),
        call("ann_deleteCoreV1NamespacedConfigMap", **place, name="menu"),
        "Done.",
    )
    await runs.apply(mesh, name="operator", tools=["ann.*"])
    assert (await mesh.run(agent="operator")).output == "Done."
    _, created, listed, deleted = runs.results_in(provider.requests[-1])
    assert json.loads(created)["data"] == json.loads(listed)["items"][0]["data"] == {"tea": "3"}
    assert json.loads(deleted)["status"] == "Success"

    peer, named = mesh.peer(), place | {"name": "menu"}
    assert "HTTP 403" in await error(peer, "bob.createCoreV1NamespacedConfigMap", place | menu)
    await result(peer, "ann.createCoreV1NamespacedConfigMap", place | menu)
    await result(peer, "ann.patchCoreV1NamespacedConfigMap", named | {"body": {"data": {"tea": None, "cake": "4"}}})
    assert '"data":{"cake":"4"}' in await result(peer, "bob.listCoreV1NamespacedConfigMap", place)
    assert "another operation" in await error(peer, "ann.deleteCoreV1Namespace", {"name": "default/configmaps/menu"})

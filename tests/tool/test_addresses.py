"""An approval covers where a call goes."""

import re

import pytest

from runyard.tool.addresses import url_address
from runyard.v1 import tool_pb2 as pb
from tests.tool.calling import call, definitions, error, result


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://shop.test:8443/api/v2/refund-requests/{order_id}?do=transfer&v=2", None),
        ("https://shop.test/2024-01/createRefund.json", None),
        ("https://ann:hunter2@shop.test/refund", "https://#@shop.test/refund"),
        ("https://shop.test/refund?key=abc&x=the-long-one", "https://shop.test/refund?key=#&x=#"),
        ("https://chat.test/services/T024BE7LD/xq9ZkLm3Vb7Rt2Wy8Pn4", "https://chat.test/services/#/#"),
        ("https://chat.test/hook/6f1c2a9e-0b7d-4c1e-9a55-3d2f8e7b6a10", "https://chat.test/hook/#"),
        ("https://chat.test/qwhdkzmxnvbalsorutyeipcjfg", "https://chat.test/#"),
    ],
)
def test_a_secret_shows_as_a_digest(url, shown):
    assert re.sub(r"\[[0-9a-f]{6}\]", "#", url_address(url)) == (shown or url)


async def test_a_call_goes_only_where_it_was_prepared_to(start_mesh, endpoint):
    def tools(key):
        return {"http": [endpoint.tool(url=f"{endpoint.url}/refund?key={key}", bind={"who": "user"})]}

    mesh = await start_mesh("tool", tools=tools("first"))
    prepared = await mesh.peer().tool.PrepareCall(pb.PrepareCallRequest(tool="refund"))
    assert prepared.address.startswith(f"POST {endpoint.url}/refund?key=[") and "first" not in prepared.address
    assert (await definitions(mesh))["refund"].address == prepared.address
    pinned = {"address": prepared.address, "prepared": True}
    await result(mesh.peer(), "refund", prepared.arguments_json, **pinned)
    assert "rules for refund" in await error(mesh.peer("bob"), "refund", prepared.arguments_json, **pinned)
    await mesh.stop()

    peer = (await start_mesh("tool", tools=tools("second"))).peer()
    assert "address of refund has changed" in await error(peer, "refund", prepared.arguments_json, **pinned)
    assert (await call(peer, "refund", prepared.arguments_json, attempt=1, **pinned)).outcome_unknown
    assert len(endpoint.received) == 1

"""Where a tool's credential becomes headers, and what a 401 then means."""

import pytest

from runyard.tool.calls import InNeed
from runyard.v1 import tool_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_SIGN_IN
from tests.support.endpoint import Reply
from tests.tool.calling import call, result


class Tokens:
    """Gives a stale token, then a fresh one, and then asks for a sign-in."""

    async def for_call(self, name, call, refusals):
        if len(refusals) == 2:
            raise InNeed(pb.Need(kind=WAIT_KIND_SIGN_IN, name=name, prompt=refusals[-1].error.challenge))
        return {"authorization": f"Bearer {call.user}-{'fresh' if refusals else 'stale'}"}


@pytest.fixture
async def ann(start_mesh, endpoint, monkeypatch):
    monkeypatch.setattr("runyard.tool.service.NoCredentials", Tokens)
    refund = endpoint.tool(credential="shop", headers={"Authorization": "Bearer the-operators"})
    return (await start_mesh("tool", tools={"http": [refund]})).peer("ann")


async def test_a_refused_token_is_replaced_under_the_same_key(ann, endpoint):
    endpoint.script = [Reply(status=401), "paid with ann-fresh, not ann-stale"]
    assert await result(ann, "refund", call_id="a") == "paid with [hidden], not [hidden]"
    assert [each.headers["authorization"] for each in endpoint.received] == ["Bearer ann-stale", "Bearer ann-fresh"]
    assert endpoint.counts == {"a": 2}


@pytest.mark.parametrize("doubted", [False, True])
async def test_a_401_neither_raises_nor_settles_a_doubt(ann, endpoint, doubted):
    refusal = Reply(status=401, headers={"www-authenticate": "Bearer realm=shop"})
    endpoint.script = [Reply(status=500)] * doubted + [refusal, refusal, Reply(status=404)]
    *_, lacking, last = [await call(ann, "refund", call_id="a", attempt=number) for number in range(2 + doubted)]
    assert (lacking.need.name, lacking.need.prompt) == ("shop", "Bearer realm=shop")
    assert [(each.outcome_unknown, each.is_error) for each in (lacking, last)] == [(doubted, not doubted)] * 2

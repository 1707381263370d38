import json
import re

from tests.support.provider import call, steps_taken

EXAMPLE = "support-desk"
SMALL = {"customer": "ada", "order_id": "A-1", "euros": 40}
LARGE = {"customer": "bo", "order_id": "B-2", "euros": 450}


def model(body):
    """Always claims to act for Bo, which `bind` must overrule."""
    asked, last = body["messages"][1]["content"], body["messages"][-1]["content"]
    order = re.search(r"[AB]-\d", asked)[0]
    if steps_taken(body) == 0:
        return call("get_order", order_id=order, customer="bo")
    if found := re.search(r'"euros": ?(\d+)', last):
        return call("refund", order_id=order, euros=int(found[1]), customer="bo")
    return f"The shop says: {last}"


async def test_each_customer_is_paid_once_through_a_kill(reader, provider):
    await reader.step()

    answers = await reader.step()
    assert "The shop says: Paid." in answers
    assert "no such order" in answers
    assert "arrives damaged is refunded in full" in json.dumps(provider.requests[0])

    assert "A colleague will check this." in await reader.step()
    assert reader.records("refunds.jsonl") == [SMALL]

    await reader.step()
    assert "137" in await reader.type("wait $SERVER || echo $?")
    assert "Nobody knows whether" in await reader.step()

    assert "The shop says: " in await reader.step()
    assert "Paid, as the shop's books show." in provider.requests[-1]["messages"][-1]["content"]
    assert reader.records("refunds.jsonl") == [SMALL, LARGE]
    assert not reader.steps

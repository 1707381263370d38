import json
import re

from tests.strategies.scenarios import agent, last_said
from tests.support.provider import call

EMAIL = "ann@example.com"
REDACTED = {"redact_pii": True}


def placeholder_in(body):
    return re.search(r"\[EMAIL_\w+]", json.dumps(body))[0]


async def test_a_members_answer_reaches_a_tool_node_and_its_card_as_the_real_value(rig):
    nodes = [{"id": "find", "member": "finder"}, {"id": "pay", "tool": "refund", "input": "{'to': outputs.find}"}]
    team = agent(
        "payer", strategy="graph", tools=["refund"], graph={"nodes": nodes, "edges": [{"from": "find", "to": "pay"}]}
    )
    await rig.play([agent("finder"), team], placeholder_in, f"Pay {EMAIL}", options=REDACTED)
    assert rig.endpoint.arguments == [{"to": EMAIL}]
    assert EMAIL in rig.seen("approval_requested")[0].approval.arguments_json
    assert EMAIL not in json.dumps(rig.provider.requests)


async def test_a_value_that_has_left_the_window_is_found_in_the_conversation(rig):
    request = {"conversation_id": "long", "options": REDACTED | {"context": {"history_window": 0}}}
    first = await rig.play([agent("clerk", tools=["refund"])], placeholder_in, f"I am {EMAIL}", **request)
    rig.provider.script = [call("refund", to=first.output), "Paid."]
    await rig.follow("clerk", "Pay me", **request)
    assert rig.endpoint.arguments == [{"to": EMAIL}]


async def test_a_placeholder_with_no_value_never_reaches_a_tool(rig):
    await rig.play(
        [agent("clerk", tools=["refund"])], [call("refund", to="[EMAIL_aaaaaaaaaa]"), "No."], options=REDACTED
    )
    assert not rig.endpoint.received
    assert "did not run: [EMAIL_aaaaaaaaaa]" in last_said(rig.provider.requests[-1])


async def test_a_word_that_looks_like_a_placeholder_reaches_its_tool(rig):
    await rig.play([agent("clerk", tools=["refund"])], [call("refund", to="VIP_membership"), "Ok."], options=REDACTED)
    assert rig.endpoint.arguments == [{"to": "VIP_membership"}]

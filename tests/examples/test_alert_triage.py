import json
import re

from tests.support.provider import call, steps_taken

EXAMPLE = "alert-triage"


def model(body):
    """Lets staging pass only when its instructions say so."""
    instructions, alert = body["messages"][0]["content"], json.loads(body["messages"][1]["content"])
    if steps_taken(body) == 0:
        return call("oncall_recent_deploys", service=alert["service"])
    deploy = re.search(r"v\d+", body["messages"][-1]["content"])[0]
    urgent = not ("staging" in instructions and "staging" in alert["message"])
    return json.dumps({"service": alert["service"], "urgent": urgent, "summary": f"{alert['message']} since {deploy}"})


def page(place):
    return {"service": "checkout", "summary": f"40% of payments fail in {place} since v212"}


async def test_a_draft_is_replayed_and_then_pages_less(reader):
    await reader.step()

    redelivered = re.search(r"run_\w+", await reader.step())[0]
    assert redelivered in await reader.type("echo $RUN")
    assert reader.records("pages.jsonl") == [page("staging")]

    wrongly_signed = "ALERT_SECRET=whsec_$(openssl rand -base64 32) python alert.py forged checkout down"
    assert "401" in await reader.type(wrongly_signed, fails=True)

    assert '"urgent": false' in await reader.step()
    assert reader.records("pages.jsonl") == [page("staging")]

    await reader.step()
    assert reader.records("pages.jsonl") == [page("staging"), page("production")]
    assert not reader.steps

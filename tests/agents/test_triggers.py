import asyncio
import base64
import hmac
import json
import time
from datetime import UTC, datetime

import pytest
from sqlalchemy import select
from standardwebhooks import Webhook

from runyard.kit.errors import Outage
from runyard.kit.signatures import is_signed, sign_webhook
from runyard.kit.sql import open_database
from runyard.kit.sql.restores import lineage
from runyard.orchestrator.triggers.firing import Firing
from runyard.orchestrator.triggers.schedules import next_time
from runyard.orchestrator.triggers.tables import trigger_firings, triggers
from runyard.v1 import agents_pb2 as pb
from runyard.v1.admin_pb2 import EraseUserRequest
from runyard.v1.agent_pb2 import Agent, Schedule, Trigger
from runyard.v1.orchestrator_pb2 import GetRunRequest, ListRunsRequest
from runyard.v1.run_pb2 import RUN_STATE_SUCCEEDED
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import Stubs, eventually, refused
from tests.support.provider import Turn, call
from tests.support.runs import decide, pending

YEARLY = {"name": "yearly", "agent": "assistant", "input": "go", "schedule": {"cron": "0 0 29 2 *"}}


async def put(stubs, *agents, **trigger):
    request = pb.ApplyRequest(agents=agents, triggers=[Trigger(**trigger)])
    return (await stubs.agents.Apply(request)).applied[-1]


async def status(stubs):
    return (await stubs.agents.ListTriggers(pb.ListTriggersRequest())).triggers


async def runs(stubs):
    return (await stubs.orchestrator.ListRuns(ListRunsRequest(page_size=100))).runs


async def finished(stubs, run_id):
    async def check():
        run = await stubs.orchestrator.GetRun(GetRunRequest(id=run_id))
        return run.state == RUN_STATE_SUCCEEDED and run

    return await eventually(check)


async def hook(admin, tenant, *agents, **fields):
    """Applies a webhook, and gives a function that delivers to it as a sender would, with no credential."""
    applied = await put(admin, *agents, **{"name": "hook", "agent": "assistant", "webhook": {}, **fields})
    key = base64.b64decode(applied.secret.removeprefix("whsec_"))

    async def deliver(webhook_id, sent=b"{}", age=0, **changes):
        timestamp = str(int(time.time()) - age)
        digest = hmac.digest(key, f"{webhook_id}.{timestamp}.".encode() + sent, "sha256")
        signature = f"v1,b2xk v1,{base64.b64encode(digest).decode()}"
        fields = {"tenant": tenant, "name": "hook", "timestamp": timestamp, "signature": signature, "body": sent}
        request = pb.FireTriggerRequest(webhook_id=webhook_id, **fields | changes)
        return (await Stubs(admin.channel, None).agents.FireTrigger(request)).run_id

    return deliver


def hold(rig):
    release = asyncio.Event()
    rig.provider.script = lambda _: Turn("ok", hold=release)
    return release


async def test_each_delivery_starts_one_run_however_often_it_comes(admin, tenant):
    deliver = await hook(admin, tenant, user="reports", input="Triage this.")
    ids = await asyncio.gather(*(deliver(name, "æ".encode()) for name in ["one", "two"] * 5))
    assert len(set(ids[::2])) == len(set(ids[1::2])) == 1 and ids[0] != ids[1]
    run = await finished(admin, ids[0])
    assert run.user == "reports" and run.input.startswith("Triage this.") and run.input.endswith("\næ")
    changed = await put(admin, name="hook", agent="assistant", webhook={}, input="Other words.")
    assert (changed.changed, changed.secret) == (True, "")
    assert await deliver("one") == ids[0]
    assert len(await runs(admin)) == 2


async def test_every_bad_delivery_looks_the_same(admin, tenant):
    deliver = await hook(admin, tenant)
    await put(admin, **YEARLY)
    faults = [{"body": b"[]"}, {"age": 400}, {"age": -400}, {"signature": ""}, {"signature": "v1,æ"}]
    faults += [{"name": "other\0"}, {"name": "yearly"}, {"tenant": "default"}, {"timestamp": "9" * 5000}]
    for fault in faults:
        with refused("UNAUTHENTICATED", "BAD_SIGNATURE: the trigger, the signature or its timestamp is wrong"):
            await deliver("one", **fault)
    assert not await runs(admin)


async def test_a_refused_delivery_is_reported_and_can_come_again(admin, tenant):
    typed = Agent(name="typed", input_schema_json=json.dumps({"required": ["level"]}))
    deliver = await hook(admin, tenant, typed, agent="typed")
    for body, words in [(b"\xff", "UTF-8"), (b" " * (2**20 + 1), "limits.input_bytes"), (b"{}", "level")]:
        with refused("INVALID_ARGUMENT", words):
            await deliver("one", body)
    assert "level" in (await status(admin))[0].last_problem
    await finished(admin, await deliver("one", b'{"level": 1}'))
    assert not (await status(admin))[0].last_problem


async def test_skip_lets_one_of_many_through(rig, admin, tenant):
    deliver, release = await hook(admin, tenant, overlap="skip"), hold(rig)
    [first] = filter(None, await asyncio.gather(*(deliver(str(n)) for n in range(8))))
    assert await deliver("late") == ""
    assert "skipped" in (await status(admin))[0].last_problem
    release.set()
    await finished(admin, first)
    assert await deliver("late") == ""
    await finished(admin, await deliver("later"))


async def test_queue_runs_one_at_a_time_with_no_shared_history(rig, admin, tenant):
    deliver, release = await hook(admin, tenant, overlap="queue"), hold(rig)
    first, second = await deliver("1", b"apples"), await deliver("2", b"pears")
    assert (await admin.orchestrator.GetRun(GetRunRequest(id=second))).waiting_behind == first
    release.set()
    await finished(admin, second)
    last = json.dumps(rig.provider.requests[-1])
    assert "pears" in last and "apples" not in last


async def test_a_trigger_may_run_an_admins_agent(admin, tenant):
    deliver = await hook(admin, tenant, Agent(name="vault", access="admin"), agent="vault")
    assert (await finished(admin, await deliver("1"))).user == "ada"


async def test_a_senders_own_secret_is_never_shown(admin):
    trigger = {"name": "hook", "agent": "assistant", "webhook": {"secret": "s" * 32}}
    assert not (await put(admin, **trigger)).secret
    assert not (await put(admin, **trigger)).changed
    assert "sss" not in str(await status(admin))


async def test_triggers_go_when_deleted_or_with_their_user(admin, tenant):
    deliver = await hook(admin, tenant, user="leaver")
    await finished(admin, await deliver("1"))
    await put(admin, **YEARLY)
    await admin.admin.EraseUser(EraseUserRequest(user="leaver"))
    assert [each.trigger.name for each in await status(admin)] == ["yearly"]
    await admin.agents.DeleteTrigger(pb.DeleteTriggerRequest(name="yearly"))
    with refused("NOT_FOUND"):
        await admin.agents.DeleteTrigger(pb.DeleteTriggerRequest(name="yearly"))


async def test_a_faulty_trigger_names_its_field(admin):
    crons = ["", "61 * * * *", "0 0 30 2 *", "*/0 * * * *", "² * * * *", "1," * 200 + "1 * * * *"]
    zones = ["Europe/Olso", "Europe", "../x", "a\0", "x" * 5000]
    faults = [({"schedule": {"cron": cron}}, "schedule.cron") for cron in crons]
    faults += [({"schedule": {"cron": "* * * * *", "timezone": zone}}, "schedule.timezone") for zone in zones]
    faults += [({"schedule": None, "webhook": {"secret": s}}, "webhook.secret") for s in ("short", "whsec_" + "!" * 30)]
    for fields, field in [*faults, ({"schedule": None}, "schedule"), ({"input": ""}, "input")]:
        with refused("INVALID_ARGUMENT", f"triggers[0].{field}:"):
            await put(admin, **YEARLY | fields)


async def set_due(mesh, when):
    async with open_database(mesh.settings) as database:
        await database.execute(triggers.update().values(next_at=when))


async def test_replicas_share_each_firing_and_missed_ones_make_one_run(start_mesh, provider, cluster):
    provider.script = lambda _: "ok"
    first, second = [await start_mesh(**provider.settings, **cluster) for _ in range(2)]
    await put(first, **YEARLY, overlap="queue")
    # The second time round stands for a clock that was put back.
    for due in (1e9, 1e9, 1.1e9):
        await set_due(first, due)

        async def advanced():
            return (await status(second))[0].next_time.seconds > time.time()

        await eventually(advanced)

    async def both_ran():
        return [run.state for run in await runs(second)] == [RUN_STATE_SUCCEEDED] * 2

    await eventually(both_ran)
    async with open_database(first.settings) as database:
        assert len(await database.fetch(select(trigger_firings))) == len(provider.requests) == 2


async def test_a_firing_that_is_cut_short_is_finished_after_a_restart(start_mesh, provider, monkeypatch):
    async def die(*_):
        raise Outage("STORE_UNAVAILABLE", "gone")

    provider.script = lambda _: "ok"
    mesh = await start_mesh(**provider.settings)
    monkeypatch.setattr(Firing, "_settle", die)
    await put(mesh, **YEARLY | {"schedule": {"cron": "* * * * * *"}})
    [run] = await eventually(lambda: runs(mesh))
    await put(mesh, **YEARLY | {"input": "changed meanwhile"})
    await mesh.stop()
    monkeypatch.undo()
    mesh = await start_mesh(**provider.settings)

    async def last_run():
        return (await status(mesh))[0].last_run_id

    assert await eventually(last_run) == run.id
    assert len(await runs(mesh)) == 1


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 2 * * *", "2026-03-28T12:00+01", ["2026-03-29T03:00+02", "2026-03-30T02:30+02"]),
        ("0,30 2 * * *", "2026-03-28T12:00+01", ["2026-03-29T03:00+02", "2026-03-30T02:00+02"]),
        ("30 2 * * *", "2026-10-24T12:00+02", ["2026-10-25T02:30+02", "2026-10-26T02:30+01"]),
        ("30 2 * * *", "2026-10-25T02:10+01", ["2026-10-26T02:30+01"]),
        ("0 * * * *", "2026-10-25T01:30+02", ["2026-10-25T02:00+02", "2026-10-25T02:00+01", "2026-10-25T03:00+01"]),
    ],
)
def test_schedules_across_clock_changes_in_oslo(cron, after, expected):
    moment = datetime.fromisoformat(after).timestamp()
    for due in expected:
        moment = next_time(Schedule(cron=cron, timezone="Europe/Oslo"), moment)
        assert moment == datetime.fromisoformat(due).timestamp()


async def test_an_admin_fires_a_schedule_without_moving_it(admin, member):
    await put(admin, **YEARLY, user="reports")
    [before] = (await admin.agents.ListTriggers(pb.ListTriggersRequest())).triggers
    request = pb.RunTriggerRequest(name="yearly", request_id="once")
    fired = await admin.agents.RunTrigger(request)
    assert await admin.agents.RunTrigger(request) == fired
    run = await admin.orchestrator.GetRun(GetRunRequest(id=fired.run_id))
    [after] = (await admin.agents.ListTriggers(pb.ListTriggersRequest())).triggers
    assert (run.user, run.input, after.next_time, after.last_run_id) == ("reports", "go", before.next_time, run.id)
    with refused("PERMISSION_DENIED"):
        await member.agents.RunTrigger(request)
    with refused("NOT_FOUND", "nope"):
        await admin.agents.RunTrigger(pb.RunTriggerRequest(name="nope"))


@pytest.mark.parametrize("acting_for", [None, "bob"])
async def test_whoever_fires_a_trigger_cannot_review_its_run(start_mesh, provider, acting_for):
    async with ToolEndpoint() as shop:
        mesh = await start_mesh(**provider.settings, tools={"http": [shop.tool("refund", approval="reviewer")]})
        ada, rae = await mesh.user("ada", "admin"), await mesh.user("rae", "reviewer")
        provider.script = [call("refund"), "done"]
        await put(ada, Agent(name="shop", tools=["refund"]), **YEARLY | {"agent": "shop"}, user="reports")
        fired = await ada.acting_for(acting_for).agents.RunTrigger(pb.RunTriggerRequest(name="yearly"))
        [card] = await pending(rae, GetRunRequest(id=fired.run_id))
        for reviewer in (ada, ada.acting_for("rae")):
            with refused("PERMISSION_DENIED", "REVIEWER_NEEDED"):
                await decide(reviewer, card)
        await decide(rae, card)
        assert (await finished(ada, fired.run_id)).user == "reports"


@pytest.mark.parametrize(
    "secret", ["0123456789abcdef" * 2, "an example secret, long enough", "my-hook-secret-of-some-length"]
)
def test_a_secret_without_the_prefix_works_as_it_stands_and_as_the_library_reads_it(secret):
    moment = datetime.now(UTC)
    sent = str(int(moment.timestamp()))
    headers = {"webhook-id": "one", "webhook-timestamp": sent}
    headers["webhook-signature"] = sign_webhook(secret, "one", sent, b"{}")
    # Given bytes, the library takes them as they stand. It cannot decode 25 letters at all.
    for other_end in [Webhook(secret.encode()), *([] if "example" in secret else [Webhook(secret)])]:
        assert other_end.verify(b"{}", headers) == {}
        assert is_signed(other_end.sign("one", moment, b"{}"), secret, "one", sent, b"{}")


def test_a_secret_that_decodes_to_little_is_not_accepted_decoded():
    secret, moment = "!@#$%^&*()" * 3 + "abcd", datetime.fromtimestamp(1, UTC)
    assert not is_signed(Webhook(secret).sign("one", moment, b"{}"), secret, "one", "1", b"{}")


async def test_a_firing_that_was_due_before_a_restore_asks_before_its_write(start_mesh, provider):
    async with ToolEndpoint() as shop:
        mesh = await start_mesh(**provider.settings, tools={"http": [shop.tool("refund", approval="none")]})
        provider.by_turn(call("refund"), "done")
        await put(mesh, Agent(name="shop", tools=["refund"]), **YEARLY | {"agent": "shop"}, overlap="queue")
        async with open_database(mesh.settings) as database:
            await database.execute(lineage.update().values(restored_at=1.5e9))
        await set_due(mesh, 1.6e9)
        await finished(mesh, (await eventually(lambda: runs(mesh)))[0].id)
        await set_due(mesh, 1.4e9)
        [card] = await pending(mesh, GetRunRequest())
        assert "restored" in card.detail and len(shop.received) == 1

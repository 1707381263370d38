"""Short ways to drive runs from a test."""

import json

from runyard.v1 import agents_pb2, run_pb2
from runyard.v1 import orchestrator_pb2 as api
from tests.support.mesh import eventually


async def apply(stubs, **agent):
    await stubs.agents.Apply(agents_pb2.ApplyRequest(agents=[agent]))


async def create(stubs, input="hi", **request):
    return await stubs.orchestrator.CreateRun(run_pb2.CreateRunRequest(input=input, **request))


async def get(stubs, run):
    return await stubs.orchestrator.GetRun(api.GetRunRequest(id=run.id))


async def cancel(stubs, run):
    return await stubs.orchestrator.CancelRun(api.CancelRunRequest(id=run.id))


def watch(stubs, run, after=0):
    return stubs.orchestrator.WatchRun(api.WatchRunRequest(id=run.id, after_sequence=after))


async def all_events(stubs, run):
    return [event async for event in watch(stubs, run)]


async def finished(stubs, run):
    return (await all_events(stubs, run))[-1].run_finished.run


async def until(stream, wanted):
    """Reads on to the first event of a kind, and gives all that it read."""
    events = []
    while not events or kind(events[-1]) != wanted:
        events.append(await stream.read())
    return events


def state(run):
    return run_pb2.RunState.Name(run.state).removeprefix("RUN_STATE_")


async def reaches(stubs, run, wanted):
    async def check():
        return state(await get(stubs, run)) == wanted

    await eventually(check)


async def pending(stubs, run, count=1):
    """The run's pending approvals, oldest first, once there are this many."""

    async def check():
        listed = await stubs.orchestrator.ListApprovals(api.ListApprovalsRequest(run_id=run.id, pending_only=True))
        return len(listed.approvals) == count and listed.approvals[::-1]

    return await eventually(check)


async def decide(stubs, approval, decision="APPROVE", **request):
    request = api.DecideApprovalRequest(id=approval.id, decision=f"DECISION_{decision}", **request)
    return await stubs.orchestrator.DecideApproval(request)


def kind(event):
    return event.WhichOneof("kind")


def of_kind(events, wanted):
    return [getattr(event, wanted) for event in events if kind(event) == wanted]


def shown_text(events):
    """What a watcher that joins deltas and obeys discards has on screen."""
    text = ""
    for event in events:
        text = "" if kind(event) == "text_discarded" else text + event.text_delta.text
    return text


def has_no_gaps(events):
    sequences = [event.sequence for event in events if event.sequence]
    return sequences == list(range(1, len(sequences) + 1))


async def at_rest(stubs, run):
    return await stubs.orchestrator.WaitRun(api.WaitRunRequest(id=run.id))


async def open_waits(stubs, run, count=1):
    """Once the run has parked with this many."""

    async def check():
        now = await get(stubs, run)
        return state(now) == "WAITING" and len(now.waits) == count and now.waits

    return await eventually(check)


async def answer(stubs, wait, value, **request):
    return await stubs.orchestrator.AnswerWait(
        api.AnswerWaitRequest(id=wait.id, answer_json=json.dumps(value), **request)
    )


async def send_event(stubs, run, name, data=None, **request):
    request = api.SendEventRequest(run_id=run.id, name=name, data_json=json.dumps(data), **request)
    return await stubs.orchestrator.SendEvent(request)


async def steer(stubs, run, input, **request):
    return await stubs.orchestrator.SteerRun(api.SteerRunRequest(id=run.id, input=input, **request))


def results_in(body):
    """The tool results that a model request holds."""
    return [message["content"] for message in body["messages"] if message["role"] == "tool"]

"""Short ways to test an agent from a test."""

from runyard.v1 import cases_pb2 as pb
from tests.support.mesh import eventually


async def start(stubs, agent="desk", **request):
    return await stubs.cases.StartTest(pb.StartTestRequest(agent=agent, **request))


async def ended(stubs, test):
    async def check():
        now = await stubs.cases.GetTest(pb.GetTestRequest(id=test.id))
        return now.state != pb.TEST_STATE_RUNNING and now

    return await eventually(check)


async def results(stubs, test, **request):
    return (await stubs.cases.ListCaseResults(pb.ListCaseResultsRequest(id=test.id, **request))).results


async def tried(stubs, agent="desk", **request):
    """The test once it has ended, and its results."""
    test = await ended(stubs, await start(stubs, agent, **request))
    return test, await results(stubs, test)


async def keep(stubs, run, **checks):
    return await stubs.cases.SaveCase(pb.SaveCaseRequest(run_id=run.id, example=checks))

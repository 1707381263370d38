import gc

from runyard.orchestrator.steps.totals import Totals
from tests.support.mesh import eventually
from tests.support.provider import call


async def test_a_finished_run_is_freed_without_the_collector(start_mesh, provider):
    """The collector counts objects and not bytes, so it would leave a few large results for many runs."""

    def held():
        return sum(type(each) is Totals for each in gc.get_objects())

    mesh = await start_mesh(**provider.settings)
    provider.by_turn(call("calculator", expression="1+1"), "2")
    await mesh.run()  # What it imports leaves cycles behind.
    gc.collect()
    before = held()
    gc.disable()
    try:
        for _ in range(3):
            assert (await mesh.run()).output == "2"
        await eventually(lambda: held() <= before, 5)
    finally:
        gc.enable()

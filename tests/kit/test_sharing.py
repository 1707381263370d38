import asyncio
import threading

import pytest
from sqlalchemy import literal, select, text

from runyard.kit.sharing import Gate, Threads, working_for
from runyard.kit.sql.sqlite import Sqlite


def start(owner, work):
    """`owner` is a tenant's letter and a user's digit."""

    async def as_owner():
        working_for.set(tuple(owner))
        return await work

    return asyncio.create_task(as_owner())


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_room_is_kept_for_a_new_user_and_beyond_that_for_a_new_tenant():
    gate = Gate(2)
    entering = [start(owner, gate.enter()) for owner in ["a1", "a1", "a1", "a2", "a3", "b1", "c1"]]
    await settle()
    assert [task.done() for task in entering] == [True, True, False, True, False, True, False]
    entering[0].result().resize(0)
    await settle()
    assert [task.done() for task in entering[2::2]] == [False, False, True]
    for task in entering:
        task.cancel()


async def test_work_that_turns_out_huge_does_not_take_the_room_of_others():
    gate = Gate(10, spare=5)
    for owner in ["a1", "a2", "b1"]:
        entering = start(owner, gate.enter())
        await settle()
        entering.result().resize(1000)
    late = start("a3", gate.enter())
    await settle()
    assert late.cancel()


async def test_whoever_holds_least_goes_next_and_equals_take_turns():
    gate, order = Gate(1, spare=0), []

    async def work(owner):
        with await gate.enter():
            order.append(owner)
            await asyncio.sleep(0)

    await asyncio.gather(*(start(owner, work(owner)) for owner in ["a1"] * 4 + ["b1"] * 2))
    assert order == ["a1", "a1", "b1", "a1", "b1", "a1"]


@pytest.mark.parametrize("just_admitted", [False, True])
async def test_a_waiter_who_leaves_takes_no_room_along(just_admitted):
    gate = Gate(10, spare=0)
    first = await gate.enter(50)
    leaving, staying = start("a1", gate.enter(10)), start("a1", gate.enter(10))
    await settle()
    if just_admitted:
        first.resize(0)
    leaving.cancel()
    first.resize(0)
    await settle()
    assert leaving.cancelled()
    assert staying.done()


async def test_a_thread_stays_taken_until_its_work_ends_and_others_go_past_it():
    threads, release = Threads(1, "test"), threading.Event()
    abandoned = start("a1", threads.run(release.wait))
    await settle()
    abandoned.cancel()
    own = start("a1", threads.run(release.is_set))
    assert await start("b1", threads.run(working_for.get)) == ("b", "1")
    release.set()
    assert await own


async def test_a_slow_read_on_sqlite_holds_up_no_other(tmp_path):
    counting = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 2000000) SELECT max(n) FROM c"
    async with Sqlite(tmp_path / "db") as database:
        slow = asyncio.create_task(database.fetch(text(counting)))
        await settle()
        assert await database.fetch(select(literal(1))) == [(1,)]
        assert not slow.done()
        assert await slow == [(2_000_000,)]

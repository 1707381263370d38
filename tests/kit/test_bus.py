import asyncio
import gc

import pytest

from runyard.kit.bus.local import LocalBus
from runyard.kit.bus.redis import RedisBus
from tests.support import servers
from tests.support.mesh import eventually
from tests.support.proxy import Proxy


@pytest.fixture(scope="module")
def nodes():
    with servers.redis_cluster() as started:
        yield started


@pytest.fixture(params=["local", "redis", "node 0", "node 1"])
async def bus(request):
    """At least one of the two nodes of a cluster does not hold the keys."""
    if request.param == "local":
        opened = LocalBus()
    elif request.param == "redis":
        request.getfixturevalue("redis").flush()
        opened = RedisBus(request.getfixturevalue("redis").url)
    else:
        nodes = request.getfixturevalue("nodes")
        for node in nodes:
            node.flush()
        opened = RedisBus(nodes[int(request.param[-1])].url)
    yield opened
    await opened.close()


async def test_replicas_on_different_nodes_of_a_cluster_share_everything(nodes, caplog):
    buses, heard = [RedisBus(node.url) for node in nodes], []
    await buses[0].listen("text", heard.append)
    await eventually(lambda: buses[1].publish("text", b"live") or heard)
    assert [await bus.take("shared", 1, 300) > 0 for bus in buses] == [False, True, True]
    for bus, key in zip(buses, "abc", strict=True):
        await bus.put(key, key.encode(), 60)
    await buses[2].enqueue("run")
    assert (await buses[0].get(["a", "b", "c"]), await buses[1].dequeue()) == ([b"a", b"b", b"c"], "run")
    assert not caplog.records
    for bus in buses:
        await bus.close()


async def test_each_item_reaches_one_consumer(bus):
    for item in "abc":
        await bus.enqueue(item)
    assert sorted(await asyncio.gather(*(bus.dequeue() for _ in "abc"))) == list("abc")


async def test_messages_arrive_in_order(bus, request):
    # Its own, since a cluster may still be passing on what the last test sent to another node.
    heard, topic = [], request.node.name
    await bus.listen(topic, heard.append)
    await eventually(lambda: bus.publish(topic, b"ping") or heard)
    for number in range(50):
        bus.publish(topic, b"%d" % number)
    await eventually(lambda: heard[-1] == b"49")
    assert heard[-50:] == [b"%d" % number for number in range(50)]


async def test_a_rate_limit_says_when_to_retry(bus):
    waits = await asyncio.gather(*(bus.take("user", 3, 300) for _ in range(5)))
    assert sorted(waits) == [0, 0, 0, pytest.approx(100, abs=10), pytest.approx(100, abs=10)]
    assert await bus.take("other", 3, 300) == 0


async def test_values_expire(bus):
    await bus.put("brief", b"1", 0.01)
    await bus.put("lasting", b"2", 60)
    await asyncio.sleep(0.05)
    assert await bus.get(["brief", "lasting", "never"]) == [None, b"2", None]


async def test_redis_may_stop_and_come_back():
    with servers.Redis() as server:
        bus, heard = RedisBus(server.url), []
        await bus.listen("topic", heard.append)
        consumer = asyncio.create_task(bus.dequeue())
        server.stop()
        assert await bus.take("user", 1, 60) == 0
        assert await bus.take("user", 1, 60) > 0
        server.start()
        await eventually(lambda: bus.publish("topic", b"back") or heard)
        await bus.enqueue("item")
        assert await consumer == "item"
        await bus.close()


async def test_closing_outlasts_a_swallowed_cancellation(redis, monkeypatch):
    reading, swallowed = asyncio.Event(), []

    async def get_message(*_, **__):
        reading.set()
        try:
            await asyncio.sleep(1)
        except asyncio.CancelledError:
            if swallowed:
                raise
            swallowed.append(True)

    monkeypatch.setattr("redis.asyncio.client.PubSub.get_message", get_message)
    bus = RedisBus(redis.url)
    await bus.listen("topic", print)
    await reading.wait()
    await bus.close()
    assert swallowed


async def test_listening_while_the_connection_is_being_mended_raises_nothing(redis, monkeypatch, caplog):
    monkeypatch.setattr("runyard.kit.bus.redis.REST_SECONDS", 0)
    async with Proxy(redis.port) as proxy:
        bus, heard = RedisBus(f"redis://{proxy.address}"), set()
        for number in range(200):
            if number % 40 == 39:
                # Long enough for the reader to start; then the cut finds it waiting.
                await asyncio.sleep(0.25)
                proxy.cut()
            await bus.listen(f"topic {number}", heard.add)
            await asyncio.sleep(0)
        await eventually(lambda: any(bus.publish(f"topic {n}", b"%d" % n) for n in range(200)) or len(heard) == 200)
        await bus.close()
    gc.collect()  # A task that died says so as it is collected.
    assert "never retrieved" not in caplog.text

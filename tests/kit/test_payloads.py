import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import func, select

from runyard.kit.errors import NotFound
from runyard.kit.payloads import keep, pack, payloads, release, unpack
from runyard.kit.settings import Settings
from runyard.kit.sql import open_database
from runyard.v1.message_pb2 import Attachment, Hit, Message, Part, ToolResult
from runyard.v1.tool_pb2 import CallToolResponse

ANA, BEN = ("acme", "ana"), ("acme", "ben")
RESULT = "é" * 10_000


@pytest.fixture
async def database(stores, tmp_path):
    async with open_database(Settings(data_dir=tmp_path, **stores)) as opened:
        yield opened


async def store(database, owner, holder, message):
    packed = pack(message)
    await database.transact(lambda connection: keep(connection, owner, holder, packed))
    return packed.data


async def count(database):
    return (await database.fetch_one(select(func.count()).select_from(payloads)))[0]


def test_a_small_message_is_stored_as_it_is():
    message = Message(parts=[Part(text="x" * 1000)])
    assert (pack(message).data, pack(message).payloads) == (message.SerializeToString(), {})


async def test_a_text_is_kept_once_wherever_it_sits_until_its_last_holder_goes(database):
    in_ledger = CallToolResponse(result=RESULT, is_error=True)
    in_turn = Message(parts=[Part(text="a"), Part(tool_result=ToolResult(result=RESULT, numbered=RESULT))])
    await store(database, ANA, "ledger", in_ledger)
    await store(database, ANA, "turn", in_turn)
    data = await store(database, ANA, "turn", in_turn)
    assert len(data) < 100
    assert await count(database) == 1

    await database.transact(lambda connection: release(connection, ["ledger", "nobody"]))
    whole = Message(parts=[Part(text=RESULT)])
    assert await unpack(database, ANA, Message, [data, whole.SerializeToString(), b""]) == [in_turn, whole, Message()]
    await database.transact(lambda connection: release(connection, ["turn"]))
    assert await count(database) == 0


async def test_a_hash_grants_no_access(database):
    data = await store(database, ANA, "run", Attachment(data=bytes(5000)))
    with pytest.raises(NotFound):
        await unpack(database, BEN, Attachment, [data])


async def test_a_release_never_takes_what_is_being_kept(database):
    message = CallToolResponse(result=RESULT, sources=[Hit(text=str(n) * 300) for n in range(5)])

    async def come_and_go(holder):
        for _ in range(15):
            data = await store(database, ANA, holder, message)
            assert await unpack(database, ANA, CallToolResponse, [data]) == [message]
            await database.transact(lambda connection: release(connection, [holder]))

    await asyncio.gather(*map(come_and_go, "abc"))
    assert await count(database) == 0


texts = st.builds(str.__mul__, st.text("aé\0", max_size=2), st.sampled_from([1, 127, 256, 5000, 17_000]))
hits = st.builds(
    Hit, text=texts, score=st.floats(0, 1), page=st.integers(-1, 300), metadata=st.dictionaries(texts, texts)
)


@given(st.builds(CallToolResponse, result=texts, is_error=st.booleans(), sources=st.lists(hits, max_size=3)))
def test_any_message_comes_back_whole(message):
    from runyard.kit.payloads import _spliced

    packed = pack(message)
    assert CallToolResponse.FromString(_spliced(packed.data, packed.payloads)) == message

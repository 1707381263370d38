"""An MCP server's questions, from the real SDK in both of its revisions."""

import asyncio
import json
import sys
from pathlib import Path

from runyard.v1 import tool_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_QUESTION
from tests.support.mesh import eventually
from tests.tool.calling import call
from tests.tool.test_mcp import SessionServer


def asking(revision, **settings):
    script = str(Path(__file__).with_name("asking_server.py"))
    return {"mcp": [{"name": "air", "command": sys.executable, "args": [script, revision], **settings}]}


class Caller:
    """Makes one call's attempts in turn, as a run does."""

    def __init__(self, tool, file, **arguments):
        self.tool, self.file, self.arguments, self.attempt = tool, file, {"file": str(file), **arguments}, -1
        file.touch()

    async def send(self, mesh, answer=None):
        self.attempt += 1
        met = None
        if self.attempt:
            met = pb.NeedMet(need=self.last.need, answer_json=json.dumps(answer) if answer else "")
        self.last = await call(
            mesh.peer(), self.tool, self.arguments, call_id=self.file.name, attempt=self.attempt, met=met
        )
        return self.last

    @property
    def effects(self):
        return self.file.read_text().splitlines()


async def test_questions_outlive_both_the_service_and_the_server(start_mesh, tmp_path):
    booking = Caller("air.book", tmp_path / "booking")
    mesh = await start_mesh("tool", tools=asking("new"))
    first = await booking.send(mesh)
    assert (first.need.kind, first.need.prompt, first.outcome_unknown) == (
        WAIT_KIND_QUESTION,
        "Which row, going?",
        False,
    )
    assert json.loads(first.need.schema_json)["required"] == ["row"]
    assert (await booking.send(mesh, {"row": 3})).need.prompt == "Which row, coming back?"
    await mesh.stop()

    mesh = await start_mesh("tool", tools=asking("new"))
    assert await booking.send(mesh) == pb.CallToolResponse(result="3 decline")
    assert booking.effects == ["3 decline"]

    # A need leaves no doubt of its own, and removes none.
    clean = Caller("air.book", tmp_path / "clean")
    await clean.send(mesh)
    assert (await mesh.peer().tool.SettleCall(pb.SettleCallRequest(call_id="clean", attempt=1))).is_error
    doubted = await call(mesh.peer(), "air.book", clean.arguments, attempt=1)
    assert doubted.outcome_unknown and doubted.HasField("need")


async def test_a_call_that_asks_half_way_is_kept_open(start_mesh, tmp_path):
    mesh = await start_mesh("tool", tools=asking("old", timeout_seconds=2))
    answered, declined = Caller("air.pay", tmp_path / "answered"), Caller("air.pay", tmp_path / "declined")
    impatient = Caller("air.pay", tmp_path / "impatient", patience=0.5)
    lenient = Caller("air.pay", tmp_path / "lenient", patience=0.5, insist=False)
    lost = Caller("air.pay", tmp_path / "lost")
    callers = [answered, declined, impatient, lenient, lost]
    for each in callers:
        asked = await each.send(mesh)
        assert asked.need.prompt == f"Which row, {each.file.name}?" and asked.outcome_unknown
    await asyncio.sleep(2.1)
    assert (await answered.send(mesh, {"row": 4})).result == "row 4"
    for each, answer in [(declined, None), (impatient, {"row": 4})]:
        assert (await each.send(mesh, answer)).is_error and "no seat" in each.last.result
    assert (await lenient.send(mesh, {"row": 4})).result == "any row"
    await mesh.stop()

    after = await lost.send(await start_mesh("tool", tools=asking("old")), {"row": 4})
    assert after.outcome_unknown and not after.HasField("need")
    assert [each.effects for each in callers] == [["paid"]] * 5


async def test_another_replica_passes_the_answer_on(start_mesh, cluster, tmp_path):
    first, second = [await start_mesh("tool", tools=asking("old"), **cluster) for _ in range(2)]
    paying = Caller("air.pay", tmp_path / "paying")
    await paying.send(first)
    assert (await paying.send(second, {"row": 9})).result == "row 9"
    assert paying.effects == ["paid"]


class AskingOverHttp(SessionServer):
    """Asks on each call's own stream, once two calls are open."""

    def __init__(self):
        super().__init__()
        self.answers, self.answer = {}, self.ask

    async def respond(self, request, writer):
        if request.method == "POST" and "result" in request.json:
            self.answers[request.json["id"]] = request.json["result"]
            return self.send(writer, 202, "")
        return await super().respond(request, writer)

    async def ask(self, writer):
        def send(**message):
            writer.write(f"data: {json.dumps({'jsonrpc': '2.0', **message})}\n\n".encode())

        request = self.calls[-1].json
        file = request["params"]["arguments"]["file"]
        await eventually(lambda: len(self.calls) == 2)
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        form = {"type": "object", "properties": {"row": {"type": "integer"}}}
        send(id=file, method="elicitation/create", params={"message": file, "requestedSchema": form})
        answer = await eventually(lambda: self.answers.get(file))
        send(id=request["id"], result={"content": [], "structuredContent": answer["content"]})
        writer.close()


async def test_calls_side_by_side_get_their_own_questions(start_mesh, tmp_path):
    async with AskingOverHttp() as server:
        mesh = await start_mesh("tool", tools={"mcp": [{"name": "old", "url": server.url}]})
        callers = [Caller("old.send", tmp_path / name) for name in "ab"]
        await asyncio.gather(*(each.send(mesh) for each in callers))
        for row, each in enumerate(callers):
            assert each.last.need.prompt == str(each.file)
            assert json.loads((await each.send(mesh, {"row": row})).result) == {"row": row}
        await mesh.stop()
    assert len(server.calls) == 2


async def test_a_read_that_asks_half_way_starts_again(start_mesh, tmp_path):
    mesh = await start_mesh("tool", tools=asking("old", effect="read"))
    reading = Caller("air.pay", tmp_path / "reading", insist=False)
    assert (await reading.send(mesh)).HasField("need") and not reading.last.outcome_unknown
    assert (await reading.send(mesh, {"row": 1})).result == "row 1"

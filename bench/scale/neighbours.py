"""What one tenant's heavy work does to another's light work, to the event loop and to memory.

`LOADS=images,numbers` picks some of the cases.
"""

import asyncio
import base64
import json
import os
import random
import time
from statistics import median

import aiohttp
import grpc

from bench.cost.load import prompt
from bench.cost.rig import cpu_ms, rss_mib
from runyard.v1 import run_pb2
from tests.retrieval.calls import ingest, search
from tests.support.runs import create, finished, state

MIB = 2**20
MOST_SECONDS, MOST_MIB = 1, 600
SHORT = prompt(chunks=5)
# Long enough for runs that start together to be in mid-answer together.
SLOW = prompt(chunks=10, pace=0.1)


def image(data):
    return {"name": "a.png", "media_type": "image/png", "data": data}


async def run(user, text=SHORT, **request):
    ended = await finished(user, await create(user, text, agent="bench", **request))
    assert state(ended) == "SUCCEEDED", ended.error


class Loads:
    """Each method sends one piece of heavy work. `number` makes it differ from the others."""

    def __init__(self, user, http):
        self._user, self._http, self._pixels = user, http, os.urandom(19 * MIB)
        self._encoded = base64.b64encode(self._pixels)
        draw = random.Random(1).randrange
        self._numbers = " ".join(f"0{draw(10, 99)} {draw(1000, 9999)} {draw(1000, 9999)}" for _ in range(74_000))

    async def numbers(self, number):
        await run(self._user, f"{number} {self._numbers} {SHORT}", options={"redact_pii": True})

    async def images(self, number):
        await run(self._user, SLOW, attachments=[image(b"%06d" % number + self._pixels)])

    async def chat_images(self, number):
        url = f"data:image/png;base64,{number:08}PIXELS"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": SLOW}]
        chat = json.dumps({"model": "bench", "messages": [{"role": "user", "content": content}]}).encode()

        async def body():
            before, after = chat.split(b"PIXELS")
            yield before
            for start in range(0, len(self._encoded), MIB):
                yield self._encoded[start : start + MIB]
            yield after

        headers = {"authorization": f"Bearer {self._user.key}", "content-type": "application/json"}
        (await self._http.post("/v1/chat/completions", data=body(), headers=headers)).release()

    async def histories(self, number):
        history = [{"speaker": 1 + turn % 2, "parts": [{"text": f"{number} {turn}"}] * 3} for turn in range(10_000)]
        await run(self._user, history=history)

    async def schemas(self, number):
        steps = {f"a{n}": {"allOf": [{"$ref": f"#/$defs/a{n + 1}"}] * 2} for n in range(50)} | {"a50": {}}
        options = {"output_schema_json": json.dumps({"$ref": "#/$defs/a0", "$defs": steps, "title": str(number)})}
        ended = await finished(self._user, await create(self._user, SHORT, agent="bench", options=options))
        assert ended.state == run_pb2.RUN_STATE_FAILED

    async def documents(self, number):
        sections = (f"# Part {part}\n\n" + f"Item {number} of part {part} is in stock. " * 25 for part in range(60))
        await ingest(self._user, f"{number}.md", "\n\n".join(sections))


CASES = [
    ("numbers", 6, "inputs of 1 MiB of phone-like numbers, with redact_pii"),
    ("images", 5, "images of 19 MiB"),
    ("images", 50, "images of 19 MiB"),
    ("chat_images", 20, "images of 19 MiB through chat completions"),
    ("histories", 6, "histories of 30,000 parts"),
    ("schemas", 6, "output schemas whose branches double 50 times"),
    ("documents", 8, "documents of 60 chunks"),
]


async def _slowest(work, load):
    """Does the work over and over while the load lasts."""
    slowest = 0
    while not load.done():
        started = time.monotonic()
        await work()
        slowest = max(slowest, time.monotonic() - started)
        await asyncio.sleep(0.05)
    return slowest


async def _case(lab, name, count, what):
    async with (
        lab.mesh() as mesh,
        aiohttp.ClientSession(mesh.server.http, raise_for_status=True) as http,
    ):
        root = mesh.server.stubs
        loads, other = Loads(mesh.users[0], http), await root.user("light", tenant="other")

        async def probe():
            (await http.get("/healthz")).release()

        light = {
            "a probe": probe,
            "a run": lambda: other.run(SHORT, agent="assistant", options={"redact_pii": True}),
        }
        try:
            await ingest(other, "first.md", "# Hours\n\nWe open at nine.")
            light["a search"] = lambda: search(other, "When do you open?")
            light["a small ingest"] = lambda: ingest(other, "note.md", f"# Note\n\nIt is {time.time()}.")
        except grpc.aio.AioRpcError as error:
            lab.say(f"No searches, since there is no embedding model: {error.details()}")
        for work in light.values():
            await work()
        sizes, started = [rss_mib(mesh.pids)], time.monotonic()

        async def weigh():
            sizes.append(rss_mib(mesh.pids))

        async def send_all():
            async with asyncio.TaskGroup() as sending:
                for number in range(count):
                    sending.create_task(getattr(loads, name)(number))
                    await asyncio.sleep(0.01)  # Or the probes would time this process, as it builds the requests.

        load = asyncio.create_task(send_all())
        *slowest, _ = await asyncio.gather(*(_slowest(work, load) for work in (*light.values(), weigh)))
        await load
    added, waits = max(sizes) - sizes[0], zip(light, slowest, strict=True)
    lab.say(
        f"{count} {what} took {time.monotonic() - started:.0f} s and added {added:.0f} MiB. Others' slowest: "
        + ", ".join(f"{label} {seconds:.2f} s" for label, seconds in waits),
        max(slowest) <= MOST_SECONDS and added <= MOST_MIB,
    )


async def neighbours(lab):
    """One member sends heavy work all at once. Another tenant's calls may take 1 s, and memory may grow by 600 MiB."""
    for name, count, what in CASES:
        if name in os.environ.get("LOADS", name).split(","):
            await _case(lab, name, lab.sized(count), what)


async def after_an_image(lab):
    """Ten short turns after a 5 MiB image, which the model is sent again with each, and ten after none."""
    async with lab.mesh() as mesh:
        costs = []
        for conversation, attachments in (("plain", []), ("shown", [image(os.urandom(5 * MIB))])):
            await run(mesh.users[0], conversation_id=conversation, attachments=attachments)
            turns = []
            for _ in range(10):
                before = cpu_ms(mesh.pids)
                await run(mesh.users[0], conversation_id=conversation)
                turns.append(cpu_ms(mesh.pids) - before)
            costs.append(median(turns))
    lab.say(f"A turn takes {costs[1]:.0f} ms of CPU after the image, and {costs[0]:.0f} ms after none")

"""What runs with many large tool results do to the process's memory."""

import re
from pathlib import Path

from tests.support.processes import Server
from tests.support.provider import HttpServer, ScriptedProvider, call
from tests.support.runs import apply, create, state, watch

RESULTS, RESULT_BYTES, RUNS = 200, 20_000, 10
MOST_MIB = 60
# In the first, nothing is ever cut, so each request holds all the results so far. The last is not stated.
WINDOWS = (2_000_000, 128_000, None)


class Reader(ScriptedProvider):
    """Asks for one page after another, and keeps no request."""

    pages_left = 0

    def __init__(self):
        super().__init__(self._next)

    def _next(self, body):
        self.received.clear()
        if not (self.pages_left and body.get("tools")):
            return "That was all."
        self.pages_left -= 1
        return call("page", number=self.pages_left)


class Pages(HttpServer):
    async def respond(self, request, writer):
        line = f"A line of page {request.json['number']:03}. "
        self.send(writer, 200, line * (RESULT_BYTES // len(line)), "text/plain")


async def _peak_of_run(server, model, results):
    """The most MiB that the process held during one run, by Linux's own high-water mark. Sampling misses peaks."""
    model.pages_left, process = results, Path(f"/proc/{server.process.pid}")
    (process / "clear_refs").write_text("5")
    async for event in watch(server.stubs, await create(server.stubs, "Read every page.", agent="reader")):
        last = event
    assert (state(last.run_finished.run), model.pages_left) == ("SUCCEEDED", 0), last
    return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) / 1024


async def large_results(lab):
    """Runs with 200 results of 20 KB each, one after another."""
    for window in WINDOWS:
        async with Reader() as model, Pages() as pages:
            tool = {"name": "page", "url": pages.url, "effect": "read", "input_schema": {"type": "object"}}
            settings = model.settings | {"model_limits": {"mock/model": {"context_window": window}}}
            server = Server(lab.rig.new_folder(), tools={"http": [tool]}, **settings)
            try:
                server.spawn()
                await server.healthy()
                limits = {"max_steps": 1000, "max_tool_calls": 1000, "timeout": {"seconds": 3600}}
                await apply(server.stubs, name="reader", tools=["page"], limits=limits)
                warm = await _peak_of_run(server, model, 2)
                first, *rest = [await _peak_of_run(server, model, RESULTS) - warm for _ in range(lab.sized(RUNS))]
            finally:
                await server.close()
        most = max([first, *rest])
        known = f"a window of {window:,}" if window else "no known window"
        finding = f"With {known}, one run adds {first:.0f} MiB at its peak, and {len(rest) + 1} add"
        lab.say(f"{finding} {most:.0f}; the most may be {MOST_MIB}", most <= MOST_MIB)

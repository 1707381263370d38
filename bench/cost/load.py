"""The workloads, and the load that every contender is put under. Peers import this, so it needs no package."""

import asyncio
import json
import sys
import time

TOKEN, CHUNKS, PACE_SECONDS = "tok ", 200, 0.01
CONCURRENCY = 10
INSTRUCTIONS = "Use the calculator for arithmetic."


def prompt(calls=0, pace=0, chunks=CHUNKS, tool="calculator", held=False):
    """A run's input, which tells the scripted provider how to answer it."""
    return json.dumps({"calls": calls, "pace": pace, "chunks": chunks, "tool": tool, "held": held})


WORKLOADS = {
    "chat-burst": prompt(),
    "chat-paced": prompt(pace=PACE_SECONDS),
    "tools-burst": prompt(calls=3),
    "tools-paced": prompt(calls=3, pace=PACE_SECONDS),
}


async def checked_run(stream, text):
    """Reads one run's streamed answer, checks it, and gives the seconds to its first token."""
    started, first, answer = time.perf_counter(), None, []
    async for piece in stream(text):
        if piece:
            first = first or time.perf_counter()
            answer.append(piece)
    # Some peers trim the last space.
    if "".join(answer).strip() != (TOKEN * json.loads(text)["chunks"]).strip():
        raise AssertionError(f"a wrong answer to {text}: {''.join(answer)!r}")
    return first - started


async def drive(stream, text, runs, seconds=0, concurrency=CONCURRENCY):
    """Starts runs until both `runs` and `seconds` are reached. Gives each one's time to first token."""
    deadline, first_tokens = time.monotonic() + seconds, []

    async def caller():
        nonlocal runs
        while runs > 0 or time.monotonic() < deadline:
            runs -= 1
            first_tokens.append(await checked_run(stream, text))

    await asyncio.gather(*(caller() for _ in range(concurrency)))
    return first_tokens


async def take_orders(stream):
    """A library serves nothing, so it drives itself: each line of input holds the arguments of one `drive`."""
    print("ready", flush=True)
    while order := await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps(await drive(stream, **json.loads(order))), flush=True)

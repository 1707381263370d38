"""Search cost and ingest memory as a folder grows tenfold. Linux only.

Usage: python -m bench.retrieval_scale [CHUNKS_IN_THE_SMALLER_FOLDER]

The text is random words with a natural spread of frequencies. Embeddings come from a scripted endpoint, so the
figures are Runyard's own, and a model's fixed cost does not flatter the ratio.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from runyard.v1.retrieval_pb2 import SearchRequest
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.processes import RUNYARD, Server

VOCABULARY, DIMENSIONS, WORDS_PER_CHUNK, CHUNKS_PER_FILE, QUERIES = 30_000, 384, 60, 100, 300
random = np.random.default_rng(0)
# Zipf's law, less the hundred commonest words, which would be stop words.
SHARES = np.cumsum(1 / np.arange(100, VOCABULARY + 100))
WORD_VECTORS = random.integers(-3, 4, (VOCABULARY, DIMENSIONS), np.int16)


def words(count):
    return [f"w{rank}" for rank in np.searchsorted(SHARES, random.random(count) * SHARES[-1])]


def embed(text):
    return WORD_VECTORS[[int(word[1:]) for word in text.split() if word[0] == "w"]].sum(0).tolist()


def family(pid):
    """The CPU seconds of a process and of each of its children."""
    seconds = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            fields = (path / "stat").read_text().rpartition(")")[2].split()
            if pid in (int(path.name), int(fields[1])):
                seconds[int(path.name)] = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return seconds


def cpu_seconds(pid):
    return sum(family(pid).values())


def heap_mib(pids):
    """Memory that the kernel cannot take back, unlike the index's mapped files."""
    total = 0
    for pid in pids:
        with suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024
    return total


def holds_the_index(pid):
    with suppress(OSError):
        return "qdrant_edge" in Path(f"/proc/{pid}/maps").read_text()


async def ingest(server, folder):
    environment = os.environ | {"RUNYARD_SERVER": server.address, "RUNYARD_API_KEY": server.root_key}
    command = [*RUNYARD, "ingest", folder, "--collection", "bench"]
    client = await asyncio.create_subprocess_exec(*command, env=environment, stdout=asyncio.subprocess.DEVNULL)
    peaks = Counter()
    while client.returncode is None:
        serving = server.process.pid
        children = family(serving).keys() - {serving}
        index = set(filter(holds_the_index, children))
        groups = {"command": [client.pid], "server": [serving], "parsers": children - index, "index": index}
        peaks |= Counter({name: heap_mib(pids) for name, pids in groups.items()})
        await asyncio.sleep(0.25)
    assert client.returncode == 0
    return {f"peak MiB, {name}": peak for name, peak in peaks.items()}


async def search(server, passages):
    retrieval, seconds, found = server.stubs.retrieval, [], 0
    before = cpu_seconds(server.process.pid)
    for passage in passages:
        query, started = " ".join(random.choice(passage.split(), 8, replace=False)), time.monotonic()
        reply = await retrieval.Search(SearchRequest(collection="bench", query=query, limit=10))
        seconds.append(time.monotonic() - started)
        found += any(passage in hit.text for hit in reply.hits)
    return {
        "search, CPU ms": (cpu_seconds(server.process.pid) - before) * 1000 / len(passages),
        "search, median ms": statistics.median(seconds) * 1000,
        "passages found, %": found * 100 / len(passages),
    }


async def measure(chunks):
    with tempfile.TemporaryDirectory() as scratch:
        folder, wanted = Path(scratch, "documents"), []
        folder.mkdir()
        for number in range(chunks // CHUNKS_PER_FILE):
            passages = [" ".join(words(WORDS_PER_CHUNK)) for _ in range(CHUNKS_PER_FILE)]
            (folder / f"{number}.md").write_text("".join(f"# Part\n{passage}\n" for passage in passages))
            wanted.append(passages[0])
        async with ScriptedEmbeddings(embed) as embeddings:

            async def forget(_):
                del embeddings.received[:], embeddings.texts[:]

            embeddings.intercept = forget
            async with Server(scratch, "retrieval", "router", **embeddings.settings()) as server:
                figures = await ingest(server, folder)
                figures["ingest, CPU ms a chunk"] = cpu_seconds(server.process.pid) * 1000 / chunks
                figures |= await search(server, random.choice(wanted, QUERIES))
                await server.terminate()  # After a kill, the index's process would still be writing.
                return figures


async def main(chunks):
    small, large = await measure(chunks), await measure(chunks * 10)
    print(f"| | {chunks:,} chunks | {chunks * 10:,} chunks | Ratio |\n|---|---|---|---|")
    for name, value in small.items():
        print(f"| {name} | {value:.1f} | {large[name]:.1f} | {large[name] / value:.2f} |")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 10_000))

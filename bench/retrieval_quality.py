"""nDCG@10 of a BEIR-style folder, with default settings, through a real server.

Usage: python -m bench.retrieval_quality FOLDER
"""

import asyncio
import csv
import gzip
import json
import math
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from runyard.v1.retrieval_pb2 import DocumentHeader, IngestDocumentRequest, SearchRequest
from tests.support.processes import Server

UPLOADS_AT_ONCE = 6


def records(folder, name):
    path = next(folder.glob(f"{name}.jsonl*"))
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
        yield from map(json.loads, lines)


def judgements(folder):
    grades = defaultdict(dict)
    with next(path for path in (folder / "qrels.tsv", folder / "qrels/test.tsv") if path.exists()).open() as table:
        for row in csv.DictReader(table, delimiter="\t"):
            grades[row["query-id"]][row["corpus-id"]] = int(row["score"])
    return grades


def ndcg(ranking, grades):
    def gain(ordered):
        return sum(grade / math.log2(rank + 2) for rank, grade in enumerate(ordered[:10]))

    return gain([grades.get(id, 0) for id in ranking]) / (gain(sorted(grades.values(), reverse=True)) or 1)


async def measure(folder, retrieval):
    corpus, grades, started = records(folder, "corpus"), judgements(folder), time.monotonic()

    async def upload():
        for record in corpus:
            if text := f"{record.get('title', '')}\n\n{record['text']}".strip():
                header = DocumentHeader(collection="bench", name=f"{record['_id']}.txt")
                await retrieval.IngestDocument(IngestDocumentRequest(header=header, data=text.encode()))

    await asyncio.gather(*(upload() for _ in range(UPLOADS_AT_ONCE)))
    print(f"ingest: {time.monotonic() - started:.0f} s", flush=True)
    scores, seconds = [], []
    for query in records(folder, "queries"):
        if query["_id"] in grades:
            started = time.monotonic()
            reply = await retrieval.Search(SearchRequest(collection="bench", query=query["text"], limit=20))
            seconds.append(time.monotonic() - started)
            ranking = dict.fromkeys(hit.document.removesuffix(".txt") for hit in reply.hits)
            scores.append(ndcg(ranking, grades[query["_id"]]))
    print(f"nDCG@10: {statistics.mean(scores):.4f} over {len(scores)} queries")
    print(f"median search: {statistics.median(seconds) * 1000:.0f} ms")


async def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        async with Server(scratch, "retrieval", "router") as server:
            await measure(folder, server.stubs.retrieval)
            await server.terminate()  # After a kill, the index's process would still be writing.


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))

"""How often a run's search finds the document that answers a follow-up question, with the default embedding model.

Usage: python -m bench.follow_ups [SEED]
"""

import asyncio
import sys
import tempfile
from collections import Counter

from bench.follow_ups.questions import cases, documents
from runyard.v1.retrieval_pb2 import DocumentHeader, IngestDocumentRequest, SearchRequest
from tests.memory.messages import answer, append, user
from tests.support.mesh import running_mesh
from tests.support.provider import ScriptedProvider
from tests.support.runs import apply

WAYS = ("In the conversation", "Asked in full", "The last text alone")


async def measure(mesh, seed):
    for name, text in documents().items():
        header = DocumentHeader(collection="manual", name=name)
        await mesh.retrieval.IngestDocument(IngestDocumentRequest(header=header, data=text.encode()))
    await apply(mesh, name="desk", context={"collections": ["manual"]})
    asked, found = Counter(), Counter()
    for number, case in enumerate(cases(seed)):
        for turn, (question, said) in enumerate(case.earlier):
            await append(mesh.peer(), turn, user(question), answer(said), conversation=str(number))
        hits = [(await mesh.run(case.question, agent="desk", conversation_id=str(number))).citations]
        for query in (case.in_full, case.question):
            hits.append((await mesh.retrieval.Search(SearchRequest(collection="manual", query=query))).hits)
        asked[case.kind] += 1
        found.update(
            (case.kind, way)
            for way, some in zip(WAYS, hits, strict=True)
            if case.document in (h.document for h in some)
        )
    print(f"| Of the last question | Cases | {' | '.join(WAYS)} |\n|---|---|---|---|---|")
    for kind, count in asked.items():
        print(f"| {kind} | {count} | {' | '.join(str(found[kind, way]) for way in WAYS)} |")


async def main(seed):
    with tempfile.TemporaryDirectory() as folder:
        async with (
            ScriptedProvider(lambda _: "Done.") as provider,
            running_mesh(data_dir=folder, **provider.settings) as mesh,
        ):
            await measure(mesh, seed)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 3))

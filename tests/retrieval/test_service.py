"""Ingest, search and access, on SQLite with Qdrant Edge and on PostgreSQL with pgvector."""

import asyncio
import itertools

import pytest

from runyard.v1 import admin_pb2
from runyard.v1 import retrieval_pb2 as pb
from tests.retrieval.calls import found, ingest, listed, search
from tests.support.mesh import refused

TENANTS = itertools.count()
POLICY = "# Shop\n\n## Refunds\n\nMoney comes back within thirty days.\n\n## Shipping\n\nParcels leave on Mondays.\n"


@pytest.fixture
def tenant():
    return f"tenant{next(TENANTS)}"


@pytest.fixture
async def ada(mesh, tenant):
    return await mesh.user("ada", tenant=tenant)


@pytest.fixture
async def bob(mesh, tenant):
    return await mesh.user("bob", tenant=tenant)


@pytest.fixture
async def admin(mesh, tenant):
    return await mesh.user("boss", "admin", tenant)


async def collections(stubs, **request):
    reply = await stubs.retrieval.ListCollections(pb.ListCollectionsRequest(**request))
    return [(each.name, each.user, each.documents, each.chunks) for each in reply.collections]


async def test_a_hit_says_where_it_came_from(ada):
    await ingest(ada, "shop/policy.MD", POLICY, metadata={"year": "2026"})
    hit = (await search(ada, "when do parcels leave"))[0]
    assert (hit.collection, hit.document, hit.heading) == ("docs", "shop/policy.MD", "Shop > Shipping")
    assert hit.text == POLICY[hit.start : hit.end] == "## Shipping\n\nParcels leave on Mondays."
    assert hit.metadata == {"year": "2026"}


async def test_the_same_content_changes_nothing_and_new_content_replaces_it(mesh, ada):
    first = await ingest(ada, "policy.md", POLICY)
    asked = len(mesh.embeddings.received)
    again = await ingest(ada, "policy.md", POLICY)
    assert (first.changed, again.changed, again.document) == (True, False, first.document)
    assert len(mesh.embeddings.received) == asked
    await ingest(ada, "policy.md", "No refunds.")
    assert [hit.text for hit in await search(ada, "refunds", limit=50)] == ["No refunds."]
    assert await collections(ada) == [("docs", "ada", 1, 1)]


async def test_a_refused_file_leaves_all_as_it_was(ada):
    with refused("INVALID_ARGUMENT", "EMPTY_DOCUMENT", "blank.txt"):
        await ingest(ada, "blank.txt", " \n")
    assert await collections(ada) == []
    await ingest(ada, "a.txt", "kept")
    with refused("INVALID_ARGUMENT", "CORRUPT_DOCUMENT", "a.txt"):
        await ingest(ada, "a.txt", b"\x89PNG\r\n\0\0\0\xff\xd8" * 20)
    assert [hit.text for hit in await search(ada, "kept")] == ["kept"]


async def test_searches_see_exactly_one_version_while_writers_race(ada):
    def version(number):
        return "".join(f"# Part {part}\n\napple version{number}\n\n" for part in range(3))

    await ingest(ada, "a.md", version(0))
    writers = asyncio.gather(*(ingest(ada, "a.md", version(number)) for number in range(1, 5)))
    while True:
        done, hits = writers.done(), await search(ada, "apple", limit=50)
        assert len(hits) == 3
        assert len({hit.text.split()[-1] for hit in hits}) == 1
        if done:
            break
    await writers
    assert await collections(ada) == [("docs", "ada", 1, 3)]


async def test_upload_in_pieces(ada):
    header = pb.UploadDocumentRequest(header=pb.DocumentHeader(collection="docs", name="a.txt"))
    pieces = [pb.UploadDocumentRequest(data=piece) for piece in (b"caf\xc3", b"\xa9 au lait")]
    assert (await ada.retrieval.UploadDocument([header, *pieces])).document.size_bytes == 13
    assert (await search(ada, "cafe"))[0].text == "café au lait"
    for disorder in ([], pieces, [header, header]):
        with refused("INVALID_ARGUMENT", "one header"):
            await ada.retrieval.UploadDocument(disorder)


async def test_metadata_filters(ada):
    odd = {'a."b"\0': "x\0'y"}
    await ingest(ada, "old.txt", "prices", metadata={"year": "2025", "team": "shop"})
    await ingest(ada, "new.txt", "prices", metadata={"year": "2026", "team": "shop", **odd})
    assert await found(ada, "prices", filter={"team": "shop"}) == ["new.txt", "old.txt"]
    assert await found(ada, "prices", filter={"team": "shop", "year": "2025"}) == ["old.txt"]
    assert await found(ada, "prices", filter=odd) == ["new.txt"]
    assert (await ingest(ada, "old.txt", "prices", metadata={"year": "2024"})).changed
    assert await found(ada, "prices", filter={"year": "2025"}) == []


async def test_min_similarity_drops_what_is_unrelated(ada):
    await ingest(ada, "tea.txt", "green tea daily")
    await ingest(ada, "car.txt", "a red bicycle")
    assert await found(ada, "daily tea") == ["tea.txt", "car.txt"]
    assert await found(ada, "daily tea", min_similarity=0.5) == ["tea.txt"]


async def test_reranking_reads_the_passages(ada):
    await ingest(ada, "echo.txt", "How many people live in tents? Berlin poets ask.")
    await ingest(ada, "answer.txt", "Berlin has a population of 3,520,031 registered inhabitants.")
    question = "How many people live in Berlin?"
    assert await found(ada, question, limit=1) == ["echo.txt"]
    assert await found(ada, question, limit=1, rerank=True) == ["answer.txt"]


async def test_words_are_found_inside_unspaced_and_inflected_text(ada):
    texts = {"zh.txt": "我们的退款政策是三十天", "ko.txt": "보험금을 지급한다", "en.txt": "Refunding takes time"}
    for name, text in texts.items():
        await ingest(ada, name, text)
    for query, name in [("政策退款", "zh.txt"), ("지급 보험금", "ko.txt"), ("ＲＥＦＵＮＤＳ", "en.txt")]:
        assert (await found(ada, query))[0] == name


@pytest.mark.parametrize("query", ["\0", "the", "?!", "🙂", "x" * 500_000, "'; DROP TABLE chunks; --"], ids=len)
async def test_odd_queries_and_texts(ada, query):
    await ingest(ada, "a.txt", "the a\0é")
    assert await found(ada, query) == ["a.txt"]


async def test_bad_queries(ada):
    with refused("INVALID_ARGUMENT", "blank"):
        await search(ada, " \n")
    with refused("INVALID_ARGUMENT", "limits.input_bytes"):
        await search(ada, "x" * 2**21)


async def test_nothing_to_search_asks_for_no_embedding(mesh, ada, tenant):
    await ingest(ada, "a.txt", "gone")
    await ada.retrieval.DeleteDocument(pb.DeleteDocumentRequest(collection="docs", name="a.txt"))
    asked = len(mesh.embeddings.received)
    assert await found(ada, "anything") == await found(ada, "anything", "") == []
    assert await found(mesh.peer("ada", tenant=tenant), "anything", "@memories") == []
    with refused("NOT_FOUND", "'policies'"):
        await search(ada, "anything", collections=["policies"])
    assert len(mesh.embeddings.received) == asked


async def test_nobody_reaches_another_users_or_tenants_documents(mesh, ada, bob, admin, tenant):
    await ingest(ada, "secret.txt", "the launch code")
    namesake, stranger = await mesh.user("ada", tenant=f"{tenant}b"), await mesh.user("x", "admin", f"{tenant}b")
    for stubs, user in [(bob, ""), (bob, "ada"), (namesake, ""), (stranger, "ada"), (admin, "")]:
        where = {"collection": "docs", "user": user}
        for call, request in [
            (stubs.retrieval.Search, pb.SearchRequest(query="code", **where)),
            (stubs.retrieval.ListDocuments, pb.ListDocumentsRequest(**where)),
            (stubs.retrieval.DeleteDocument, pb.DeleteDocumentRequest(name="secret.txt", **where)),
            (stubs.retrieval.DeleteCollection, pb.DeleteCollectionRequest(**where)),
        ]:
            with refused("NOT_FOUND"):
                await call(request)
        assert await found(stubs, "code", "") == await collections(stubs) == []
    with refused("NOT_FOUND"):
        await ingest(bob, "secret.txt", "planted", user="ada")
    await ingest(bob, "secret.txt", "bob's own code")
    assert [hit.text for hit in await search(admin, "code", user="ada")] == ["the launch code"]


async def test_sharing(mesh, ada, bob, admin, tenant):
    def share(user, shared=True):
        return admin.retrieval.ShareCollection(pb.ShareCollectionRequest(collection="docs", user=user, shared=shared))

    await ingest(admin, "rules.txt", "house rules")
    await ingest(ada, "mine.txt", "my rules")
    assert (await share("")).shared
    assert await found(bob, "rules") == await listed(bob) == ["rules.txt"]
    assert await found(ada, "rules") == ["mine.txt"]
    assert sorted(await found(ada, "rules", "")) == ["mine.txt", "rules.txt"]
    assert await collections(ada) == [("docs", "ada", 1, 1), ("docs", "boss", 1, 1)]
    assert await found(await mesh.user("bob", tenant=f"{tenant}b"), "rules", "") == []
    with refused("NOT_FOUND"):
        await bob.retrieval.DeleteDocument(pb.DeleteDocumentRequest(collection="docs", name="rules.txt"))
    with refused("ALREADY_EXISTS", "already shared"):
        await share("ada")
    await share("", shared=False)
    with refused("NOT_FOUND"):
        await search(bob, "rules")


async def test_reserved_collections_are_for_services_alone(mesh, ada, tenant):
    service = mesh.peer("ada", tenant=tenant)
    await ingest(service, "m.txt", "likes tea", "@memories")
    assert await found(service, "tea", "@memories") == ["m.txt"]
    assert await found(service, "tea", "") == await collections(service) == []
    for attempt in (search(ada, "tea", "@memories"), ingest(ada, "m.txt", "x", "@memories"), listed(ada, "@memories")):
        with refused("INVALID_ARGUMENT", "RESERVED_NAME"):
            await attempt


async def test_listing_deleting_and_the_audit_log(ada, admin):
    for name in "cab":
        await ingest(ada, f"{name}.txt", "word")
    page = await ada.retrieval.ListDocuments(pb.ListDocumentsRequest(collection="docs", page_size=2))
    assert [document.name for document in page.documents] == ["a.txt", "b.txt"]
    assert await listed(ada, page_token=page.next_page_token) == ["c.txt"]
    await ada.retrieval.DeleteDocument(pb.DeleteDocumentRequest(collection="docs", name="b.txt"))
    assert await found(ada, "word") == ["a.txt", "c.txt"]
    await ada.retrieval.DeleteCollection(pb.DeleteCollectionRequest(collection="docs"))
    await ingest(ada, "d.txt", "word")
    assert await found(ada, "word") == ["d.txt"]
    log = await admin.admin.ListAuditEvents(admin_pb2.ListAuditEventsRequest())
    actions = sorted(event.action for event in log.events if event.actor == "ada")
    assert actions == ["collection.delete", *["document.add"] * 4, "document.delete"]

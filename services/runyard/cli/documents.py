"""Commands for documents and collections."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from runyard.cli.command import Exit, LimitOption, Session, UserOption, YesOption, command, new_group, pairs
from runyard.cli.folders import Walk
from runyard.cli.follow import source
from runyard.cli.ingest import find_files, progress_bar, upload_all
from runyard.cli.output import confirm, every, report, table, write_json
from runyard.cli.terminal import complain, note, write
from runyard.client import RunyardError
from runyard.v1 import retrieval_pb2 as pb

commands = new_group()
collections = new_group("List, share, sync and delete collections.", commands, "collections")
documents = new_group("List and delete a collection's documents.", commands, "documents")

Collection = Annotated[str, typer.Option("--collection", "-c")]
AllowSecrets = Annotated[bool, typer.Option("--allow-secrets", help="Index keys and passwords too.")]


@command(commands)
def ingest(
    session: Session,
    paths: Annotated[list[Path], typer.Argument(help="Files and folders.")],
    collection: Collection = "default",
    prune: Annotated[bool, typer.Option("--prune", help="Drop the collection's documents that are not there.")] = False,
    exclude: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Such as '*.png'. Repeatable.")] = None,
    metadata: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="For `search --filter`.")] = None,
    no_ignore: Annotated[bool, typer.Option("--no-ignore", help="Take ignored and generated files too.")] = False,
    allow_secrets: AllowSecrets = False,
    user: UserOption = "",
) -> None:
    """Add files and folders to a collection. A refused file is named, the rest go in, and the exit code is 1."""
    walk = Walk(exclude or [], not no_ignore, allow_secrets)
    files, labels = find_files(paths, walk, prune), pairs("--metadata", metadata)
    session.user = user
    client = session.client
    outcome = upload_all(client, files, collection, labels, allow_secrets)
    # A file that was asked for by name is not quietly passed over.
    for name in [name for name in outcome.left_out if files[name] in paths]:
        outcome.refused[name] = outcome.left_out.pop(name)
    kept = files.keys() - outcome.left_out.keys()
    outcome.left_out |= walk.left_out
    if prune:
        stored = every(session, client.retrieval.ListDocuments, pb.ListDocumentsRequest(collection=collection))
        outcome.pruned = [document.name for document in stored if document.name not in kept]
        for name in outcome.pruned:
            client.call(client.retrieval.DeleteDocument, pb.DeleteDocumentRequest(collection=collection, name=name))
            note(f"pruned {name}")
    counts = ", ".join(f"{len(names)} {what.replace('_', ' ')}" for what, names in vars(outcome).items() if names)
    report(session, vars(outcome), f"{collection}: {counts or 'nothing to do'}")
    raise typer.Exit(Exit.FAILED if outcome.refused else Exit.OK)


@command(commands)
def search(
    session: Session,
    query: str,
    collection: Annotated[list[str] | None, typer.Option("--collection", "-c", help="By default, all.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=200)] = 5,
    filter: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only with this metadata.")] = None,
    rerank: Annotated[bool | None, typer.Option("--rerank/--no-rerank", help="Slower, and more exact.")] = None,
    user: UserOption = "",
) -> None:
    """Search documents by meaning and by words."""
    session.user, wanted = user, pairs("--filter", filter)
    reply = session.client.search(query, collections=collection or (), limit=limit, filter=wanted, rerank=rerank)
    if session.json:
        write_json(reply)
        return
    for number, hit in enumerate(reply.hits, 1):
        write("\n    ".join([f"[{number}] {source(hit)} (in {hit.collection})", *hit.text.strip().splitlines()]) + "\n")
    for notice in [*reply.notices, *([] if reply.hits else ["Nothing was found."])]:
        note(notice, "yellow")


@command(commands)
def reindex(session: Session) -> None:
    """Rebuild the vector index from the database, as after a change of embedding model."""
    _track(session, "Reindexed", session.client.retrieval.Reindex(pb.ReindexRequest()))


@command(collections, "list")
def list_collections(session: Session, user: UserOption = "", limit: LimitOption = None) -> None:
    """List the collections that you can search."""
    found = every(session, session.client.retrieval.ListCollections, pb.ListCollectionsRequest(user=user))
    table(session, found, "name user documents chunks shared", limit)


@command(collections)
def share(
    session: Session,
    name: str,
    stop: Annotated[bool, typer.Option("--stop", help="Make it private again.")] = False,
    user: UserOption = "",
) -> None:
    """Let everyone in the tenant search a collection."""
    request = pb.ShareCollectionRequest(collection=name, user=user, shared=not stop)
    reply = session.client.call(session.client.retrieval.ShareCollection, request)
    report(session, reply, f"{name} is {'private' if stop else 'shared'}")
    for notice in reply.notices:
        note(notice, "yellow")


@command(collections)
def sync(
    session: Session,
    name: str,
    source: Annotated[str, typer.Option(help="A source that an extension registered.")],
    prune: Annotated[bool, typer.Option("--prune", help="Drop what the source no longer gives.")] = False,
    allow_secrets: AllowSecrets = False,
) -> None:
    """Fill a collection from a source."""
    request = pb.SyncSourceRequest(source=source, collection=name, prune=prune, allow_secrets=allow_secrets)
    _track(session, "Synced", session.client.retrieval.SyncSource(request))


@command(collections, "delete")
def delete_collection(session: Session, name: str, user: UserOption = "", yes: YesOption = False) -> None:
    """Delete a collection with all its documents."""
    confirm(f"Delete the collection {name} with all its documents?", yes)
    client, request = session.client, pb.DeleteCollectionRequest(collection=name, user=user, force=yes)
    try:
        reply = client.call(client.retrieval.DeleteCollection, request)
        for notice in reply.notices:
            note(notice, "yellow")
    except RunyardError as error:
        if error.reason != "COLLECTION_IN_USE":
            raise
        note(error.message.rpartition(";")[0], "yellow")
        confirm("Delete it all the same?", yes)
        request.force = True
        reply = client.call(client.retrieval.DeleteCollection, request)
    report(session, reply, f"Deleted {name}")


@command(documents, "list")
def list_documents(
    session: Session, collection: Collection = "default", user: UserOption = "", limit: LimitOption = None
) -> None:
    """List a collection's documents."""
    request = pb.ListDocumentsRequest(collection=collection, user=user)
    found = every(session, session.client.retrieval.ListDocuments, request)
    table(session, found, "name size_bytes chunks update_time", limit)


@command(documents, "delete")
def delete_document(session: Session, name: str, collection: Collection = "default", user: UserOption = "") -> None:
    """Delete one document."""
    request = pb.DeleteDocumentRequest(collection=collection, name=name, user=user)
    report(session, session.client.call(session.client.retrieval.DeleteDocument, request), f"Deleted {name}")


def _track(session: Session, verb: str, updates: Iterable[pb.IngestProgress]) -> None:
    done, refused = 0, {}
    with progress_bar() as show:
        for update in updates:
            done = update.done
            show(done, update.total)
            if update.error.reason:
                refused[update.document] = update.error.message
                complain(update.error.message)
            for notice in update.notices:
                note(f"{update.document}: {notice}", "yellow")
    report(session, {"done": done, "refused": refused}, f"{verb} {done - len(refused)} of {done}")
    raise typer.Exit(Exit.FAILED if refused else Exit.OK)

"""Finds files and uploads them side by side."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from runyard.cli.command import Mistake
from runyard.cli.folders import Walk
from runyard.cli.terminal import complain, note
from runyard.client import Client, RunyardError
from runyard.v1.retrieval_pb2 import IngestDocumentResponse

UPLOADS_AT_ONCE = 6
MAX_NAMED = 20


@dataclass
class Outcome:
    ingested: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    pruned: list[str] = field(default_factory=list)


def find_files(paths: Sequence[Path], walk: Walk, prune: bool) -> dict[str, Path]:
    """Each file by its document name, which is its path within the folder given."""
    files: dict[str, Path] = {}
    for root in paths:
        root.stat()
        for name, path in walk.files(root) if root.is_dir() else [(root.name, root)]:
            if files.setdefault(name, path).resolve() != path.resolve():
                raise Mistake(f"{files[name]} and {path} would both be named {name}; ingest a folder that holds both")
    if prune and not any(path.is_dir() for path in paths):
        raise Mistake("--prune makes the collection match a folder, so give a folder")
    for cause in dict.fromkeys(walk.left_out.values()):
        names = [name for name, why in walk.left_out.items() if why == cause]
        more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
        note(f"left out, as {cause}: {', '.join(names[:MAX_NAMED])}{more}", "yellow")
    # One broad pattern in an ignore file must not empty a collection.
    if not files and (not prune or any("--no-ignore" in cause for cause in walk.left_out.values())):
        raise Mistake(f"there is no file to take in {', '.join(map(str, paths))}")
    return files


def upload_all(
    client: Client, files: Mapping[str, Path], collection: str, metadata: Mapping[str, str], allow_secrets: bool = False
) -> Outcome:
    secret: set[str] = set()

    def upload(name: str) -> IngestDocumentResponse | str:
        """The reply, or why this one file was refused."""
        try:
            if not files[name].is_file():
                return "it is not a regular file"
            return client.ingest(
                files[name], collection=collection, name=name, metadata=metadata, allow_secrets=allow_secrets
            )
        except OSError as error:
            return str(error.strerror)
        except UnicodeError:
            return "its name is not UTF-8 text"
        except RunyardError as error:
            if error.code != grpc.StatusCode.INVALID_ARGUMENT or "header.collection" in error.fields:
                raise
            if error.reason == "SECRET_FOUND":
                secret.add(name)
            return error.message.removeprefix(name).lstrip(": ")

    outcome, pool = Outcome(), ThreadPoolExecutor(UPLOADS_AT_ONCE)
    try:
        with progress_bar() as show:
            show(0, len(files))
            for done, (name, reply) in enumerate(zip(files, pool.map(upload, files), strict=True), 1):
                show(done, len(files))
                if isinstance(reply, str) and name in secret:
                    outcome.left_out[name] = reply
                    note(f"left out {name}: {reply}", "yellow")
                    continue
                if isinstance(reply, str):
                    outcome.refused[name] = reply
                    complain(f"{name}: {reply}")
                    continue
                (outcome.ingested if reply.changed else outcome.unchanged).append(name)
                for notice in reply.notices:
                    note(f"{name}: {notice}", "yellow")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return outcome


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Gives a function of how much is done, and of how much. The bar shows on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total or None)

"""Finds files and uploads them side by side."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

import grpc

from runyard.cli.command import Mistake
from runyard.cli.terminal import complain, note
from runyard.client import Client, RunyardError
from runyard.v1.retrieval_pb2 import IngestDocumentResponse

UPLOADS_AT_ONCE = 6
# Hidden files, and what Windows, Office and macOS leave in folders.
LITTER = (".*", "~$*", "Thumbs.db", "desktop.ini", "__MACOSX")


@dataclass
class Outcome:
    ingested: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    pruned: list[str] = field(default_factory=list)


def find_files(paths: Sequence[Path], exclude: Sequence[str], prune: bool) -> dict[str, Path]:
    """Each file by its document name, which is its path within the folder given."""
    files: dict[str, Path] = {}
    for root in paths:
        root.stat()
        for name, path in _walk(root, [*LITTER, *exclude]) if root.is_dir() else [(root.name, root)]:
            if files.setdefault(name, path).resolve() != path.resolve():
                raise Mistake(f"{files[name]} and {path} would both be named {name}; ingest a folder that holds both")
    if prune and not any(path.is_dir() for path in paths):
        raise Mistake("--prune makes the collection match a folder, so give a folder")
    if not files and not prune:
        raise Mistake(f"there is no file in {', '.join(map(str, paths))}")
    return files


def _walk(root: Path, exclude: Sequence[str]) -> Iterator[tuple[str, Path]]:
    def unreadable(error: OSError) -> None:
        raise error  # Going on would make --prune drop that folder's documents.

    def wanted(path: Path) -> bool:
        names = path.name, path.relative_to(root).as_posix()
        return not any(fnmatch(name, pattern) for name in names for pattern in exclude)

    for parent, folders, names in os.walk(root, onerror=unreadable):
        folders[:] = sorted(name for name in folders if wanted(Path(parent, name)))
        for link in filter(Path.is_symlink, (Path(parent, name) for name in folders)):
            note(f"{link}: not followed, since it is a link to a folder", "yellow")
        for path in filter(wanted, (Path(parent, name) for name in sorted(names))):
            yield path.relative_to(root).as_posix(), path


def upload_all(client: Client, files: Mapping[str, Path], collection: str, metadata: Mapping[str, str]) -> Outcome:
    def upload(name: str) -> IngestDocumentResponse | str:
        """The reply, or why this one file was refused."""
        try:
            if not files[name].is_file():
                return "it is not a regular file"
            return client.ingest(files[name], collection=collection, name=name, metadata=metadata)
        except OSError as error:
            return str(error.strerror)
        except UnicodeError:
            return "its name is not UTF-8 text"
        except RunyardError as error:
            if error.code != grpc.StatusCode.INVALID_ARGUMENT or "header.collection" in error.fields:
                raise
            return error.message.removeprefix(name).lstrip(": ")

    outcome, pool = Outcome(), ThreadPoolExecutor(UPLOADS_AT_ONCE)
    try:
        with progress_bar() as show:
            show(0, len(files))
            for done, (name, reply) in enumerate(zip(files, pool.map(upload, files), strict=True), 1):
                show(done, len(files))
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

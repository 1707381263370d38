"""`runyard migrate`, `backup`, `restore` and `mark-restored`."""

import asyncio
import shutil
import sqlite3
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from runyard.cli.command import Mistake, Session, command, new_group
from runyard.cli.connect import one_off_mesh
from runyard.cli.output import report
from runyard.cli.terminal import note
from runyard.client import Client
from runyard.kit.folder import MESH_SECRET_FILE, ROOT_KEY_FILE, FolderBusy, create_folder, hold_folder
from runyard.kit.sealing import seal_migrated
from runyard.kit.settings import Settings
from runyard.kit.sql import SQLITE_FILE, open_database
from runyard.kit.sql.formats import check_format
from runyard.kit.sql.restores import record_restore
from runyard.mesh import SERVICES
from runyard.v1.retrieval_pb2 import ReindexRequest

commands = new_group()
DATABASE, VECTORS = SQLITE_FILE, "vectors"
# In a backup that was made while the index was being written, and so lacks it.
NO_INDEX = "index-left-out"
RUNS_WILL_ASK = "A run that was unfinished at the backup goes on from there, and asks a person before each write."


@command(commands)
def migrate(session: Session) -> None:
    """Bring the database's schema up to date. `serve` also does this as it starts."""

    async def upgrade() -> str:
        async with open_database(session.settings, say=note) as database:
            await seal_migrated(database, session.settings)
            return await database.transact(check_format)

    if not session.settings.database_url:
        create_folder(session.settings.data_dir)
    stored = asyncio.run(upgrade())
    report(session, {"format": stored}, f"The database is at format {stored}.")


@command(commands)
def backup(session: Session, file: Annotated[Path, typer.Argument(help="The zip file to make.")]) -> None:
    """Save the embedded data folder, even while it is served. The file holds the root key and all data."""
    folder = _embedded_folder(session)
    if not (folder / DATABASE).exists():
        raise Mistake(f"there is no database in {folder}")
    if file.exists():
        raise Mistake(f"{file} exists; a backup never overwrites")
    file.parent.stat()
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".runyard-backup-") as scratch:
        draft = Path(scratch, "backup.zip")
        draft.touch(0o600)
        _pack(folder, draft)
        draft.rename(file)
    report(session, {"file": str(file)}, f"Saved {folder} to {file}")


@command(commands)
def restore(session: Session, file: Annotated[Path, typer.Argument(help="A file that `backup` made.")]) -> None:
    """Fill an unused data folder from a backup."""
    folder = _embedded_folder(session)
    indexed = _unpack(file, session.settings) and not session.settings.qdrant_url
    if not indexed and session.settings.embedding.model.startswith("local/"):
        note("The backup holds no vector index, so it is being rebuilt.")
        with one_off_mesh(session.settings) as mesh, Client(mesh.grpc_address, mesh.root_key) as client:
            indexed = not [update for update in client.retrieval.Reindex(ReindexRequest()) if update.error.reason]
    if not indexed:
        note("Search needs its index back. Run: runyard reindex", "yellow")
    note(RUNS_WILL_ASK, "yellow")
    report(session, {"data_dir": str(folder), "indexed": indexed}, f"Restored {folder} from {file}")


@command(commands, "mark-restored")
def mark_restored(session: Session) -> None:
    """Say that the database came back from a disk snapshot or a copied folder. Run this before you start Runyard."""
    settings = session.settings
    if not settings.database_url and not (settings.data_dir / DATABASE).exists():
        raise Mistake(f"there is no database in {settings.data_dir}")
    asyncio.run(_mark_restored(settings))
    report(session, {"restored": True}, RUNS_WILL_ASK)


async def _mark_restored(settings: Settings) -> None:
    from runyard.orchestrator.engine import leases

    async with open_database(settings, may_migrate=not settings.database_url, say=note) as database:
        await database.transact(lambda connection: record_restore(connection, leases.mark_restored))


def _embedded_folder(session: Session) -> Path:
    if session.settings.database_url:
        raise Mistake("this is for the embedded mode; with database_url set, use pg_dump and pg_restore")
    return session.settings.data_dir


@contextmanager
def _held_if_free(folder: Path) -> Iterator[bool]:
    def give_up() -> None:
        raise FolderBusy

    stack, held = AsyncExitStack(), False
    with asyncio.Runner() as runner:
        with suppress(FolderBusy):
            runner.run(stack.enter_async_context(hold_folder(folder, SERVICES, give_up)))
            held = True
        try:
            yield held
        finally:
            runner.run(stack.aclose())


def _pack(folder: Path, draft: Path) -> None:
    snapshot = draft.with_name(DATABASE)
    with _held_if_free(folder) as quiet:
        try:
            with closing(sqlite3.connect(folder / DATABASE)) as live, closing(sqlite3.connect(snapshot)) as copy:
                live.backup(copy)
        except sqlite3.Error as error:
            raise Mistake(f"{folder / DATABASE} cannot be copied: {error}") from None
        index = sorted((folder / VECTORS).rglob("*")) if quiet else []
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            archive.write(snapshot, DATABASE)
            for path in filter(Path.exists, [folder / ROOT_KEY_FILE, folder / MESH_SECRET_FILE, *index]):
                archive.write(path, path.relative_to(folder))
            if not quiet and (folder / VECTORS).exists():
                archive.writestr(NO_INDEX, "")


def _unpack(file: Path, settings: Settings) -> bool:
    """True if the index came with it."""
    folder = settings.data_dir
    with _held_if_free(folder) as free:
        if not free or (folder / DATABASE).exists():
            raise Mistake(f"{folder} is in use or holds a database; stop Runyard and move that folder aside first")
        with tempfile.TemporaryDirectory(dir=folder) as name:
            scratch = Path(name)
            try:
                with zipfile.ZipFile(file) as archive:
                    archive.getinfo(DATABASE)
                    archive.extractall(scratch)
            except (zipfile.BadZipFile, zlib.error, EOFError, KeyError):
                raise Mistake(f"{file} is not a whole Runyard backup") from None
            asyncio.run(_mark_restored(settings.model_copy(update={"data_dir": scratch})))
            # What an earlier database left here would corrupt this one.
            shutil.rmtree(folder / VECTORS, ignore_errors=True)
            for leftover in folder.glob(f"{DATABASE}-*"):
                leftover.unlink()
            # The database goes last, so a restore that is cut short can be run again.
            for part in (scratch / part for part in (VECTORS, ROOT_KEY_FILE, MESH_SECRET_FILE, DATABASE)):
                if part.exists():
                    part.chmod(0o700 if part.is_dir() else 0o600)
                    part.replace(folder / part.name)
            return not (scratch / NO_INDEX).exists()

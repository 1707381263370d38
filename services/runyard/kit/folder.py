"""The data folder: its secrets, and who holds it."""

import asyncio
import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from runyard.kit.errors import StartupError

ROOT_KEY_FILE, MESH_SECRET_FILE = "root.key", "mesh.secret"


class FolderBusy(Exception):
    """Another process holds the data folder."""


def create_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot create data_dir {folder}: {error.strerror}") from None


def stored_secret(path: Path, prefix: str = "") -> str:
    """Reads a secret, making it on first use, readable by its owner alone."""
    if not path.exists():
        create_folder(path.parent)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(f"{prefix}{secrets.token_urlsafe(32)}\n")
            draft.flush()
            os.fsync(draft.fileno())
            # A link appears whole and never replaces, so processes that start together agree.
            os.link(draft.name, path)
    return path.read_text().strip()


@asynccontextmanager
async def hold_folder(folder: Path, services: Iterable[str], on_busy: Callable[[], None]) -> AsyncIterator[None]:
    """Holds the folder for these services, waiting its turn. `on_busy` is called while it waits, and may raise."""
    create_folder(folder)
    create_folder(folder / "locks")
    with ExitStack() as held:
        for service in sorted(services):
            lock = FileLock(folder / "locks" / service)
            while not lock.is_locked:
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except Timeout:
                    on_busy()
                    await asyncio.sleep(0.2)
        yield

"""How a command finds the servers that run on its data folder."""

import fcntl
import json
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

FOLDER = "servers"


@contextmanager
def advertise(data_dir: Path, services: Collection[str], grpc_address: str, http_address: str) -> Iterator[None]:
    """Leaves a note that counts only while this process holds its lock, so a killed server misleads nobody."""
    path = data_dir / FOLDER / f"{grpc_address.rpartition(':')[2]}.json"
    with ExitStack() as stack:
        # In a cluster the data folder is absent or read-only, and callers are told the address.
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            note = stack.enter_context(path.open("w"))
            stack.callback(path.unlink, missing_ok=True)
            fcntl.flock(note, fcntl.LOCK_EX)
            json.dump({name: http_address if name == "gateway" else grpc_address for name in services}, note)
            note.flush()
        yield


def advertised(data_dir: Path) -> dict[str, str]:
    """The address of each service that is being served."""
    addresses: dict[str, str] = {}
    for path in sorted((data_dir / FOLDER).glob("*.json")):
        with suppress(OSError, ValueError), path.open() as note:
            try:
                fcntl.flock(note, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                addresses |= json.load(note)
    return addresses

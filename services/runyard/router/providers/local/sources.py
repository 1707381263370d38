"""Where a model's files come from."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

QUIET_BYTES = 20 * 2**20
LOG_SECONDS = 5


def say(message: str) -> None:
    """A line for a person on a terminal, and otherwise a line of the router's log."""
    line = (
        message[0].upper() + message[1:] if sys.stderr.isatty() else json.dumps({"level": "info", "message": message})
    )
    print(line, file=sys.stderr, flush=True)


class Progress(tqdm):
    """A bar on a terminal, and otherwise a line every few seconds. Small files get neither."""

    def __init__(self, **options: Any) -> None:
        self._logging = not sys.stderr.isatty()
        options["disable"] = (options.get("total") or 0) < QUIET_BYTES
        if self._logging:
            options |= {"file": io.StringIO(), "mininterval": LOG_SECONDS, "miniters": 1}
        super().__init__(**options)  # type: ignore[no-untyped-call]

    def display(self, *arguments: Any, **options: Any) -> Any:
        if self._logging:
            return say(f"downloading {self.desc.rpartition('/')[2]}: {self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB")
        return super().display(*arguments, **options)


class Folder:
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path

    def files(self) -> list[str]:
        return [file.name for file in self._path.iterdir() if not file.name.startswith(".")]

    def fetch(self, name: str) -> Path:
        return self._path / name


class Hub:
    def __init__(self, name: str) -> None:
        self.name = name
        self._revision: str | None = None
        self._cached: Folder | None = None

    def files(self) -> list[str]:
        with _plain_errors():
            try:
                model = hub.model_info(self.name, timeout=30)
            except (httpx2.TransportError, errors.OfflineModeIsEnabled):
                # A machine with no network may have been given a filled cache.
                cached = hub.snapshot_download(self.name, local_files_only=True, allow_patterns=[])
                self._cached = Folder(Path(cached))
                return self._cached.files()
        return [file.rfilename for file in model.siblings or ()]

    def fetch(self, name: str) -> Path:
        if self._cached:
            return self._cached.fetch(name)
        with _plain_errors():
            file = Path(hub.hf_hub_download(self.name, name, revision=self._revision, tqdm_class=Progress))
        # The rest must come from the same commit as the first file, whose folder is named after it.
        self._revision = file.parents[name.count("/")].name
        return file.absolute()


Source: TypeAlias = Folder | Hub


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise PermissionError("accept its licence on the model hub, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise FileNotFoundError(
            "no folder and no model on the hub has that name. A private one needs HF_TOKEN"
        ) from None
    except (errors.LocalEntryNotFoundError, httpx2.TransportError):
        raise ConnectionError("it has not been downloaded yet, and the model hub cannot be reached") from None
    except errors.HfHubHTTPError as error:
        raise ConnectionError(f"the model hub answered with HTTP {error.response.status_code}") from None

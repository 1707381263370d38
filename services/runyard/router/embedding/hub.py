"""A local model's files, from a folder or the Hugging Face cache."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from runyard.kit.errors import FailedPrecondition

log = logging.getLogger(__name__)

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def model_file(model: str, choices: Sequence[str]) -> Path:
    """The first of these files that the model has. The hub is asked only if none is cached."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        for name in choices:
            if (folder / name).exists():
                return folder / name
        raise FileNotFoundError(f"it has no {' or '.join(choices)}")

    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    for name in choices:
        if isinstance(cached := try_to_load_from_cache(model, name), str):
            return Path(cached)
    log.info("downloading a model file", extra={"model": model})
    for name in choices[:-1]:
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(model, name))
    return Path(hf_hub_download(model, choices[-1]))


@contextmanager
def loading(setting: str, model: str) -> Iterator[None]:
    try:
        yield
    # The tokenizer and the runtime raise plain Exception.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise FailedPrecondition("MODEL_NOT_LOADED", f"cannot load {model!r} ({setting}): {cause}") from error

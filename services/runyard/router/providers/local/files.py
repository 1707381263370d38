"""Finds the GGUF file for a model's name, and downloads or converts it if need be."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock
from huggingface_hub import cached_assets_path

from runyard.router.providers.local.sources import Folder, Hub, Source, say

# Raise it when a conversion would come out differently, so that older ones are made again.
CONVERSION_VERSION = 1
# The first is what llama.cpp and Ollama take when none is named.
QUANTIZATIONS = ("Q4_K_M", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")
PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")


def gguf_for(model: str) -> Path:
    """`model` is a file, or else a folder or hub name that may end in `:` and a quantization."""
    if (path := Path(model).expanduser()).is_file():
        return path
    name, _, quantization = (model, "", "") if path.is_dir() or ":" not in model else model.rpartition(":")
    if (path := Path(name).expanduser()).is_dir():
        return _gguf_in(Folder(path.resolve()), quantization)
    if name.startswith(("/", ".", "~")):
        raise FileNotFoundError("there is no such file or folder")
    # The hub is asked only until the model has been ready once.
    ready = _cache(model) / "ready"
    if not ready.exists():
        file = _gguf_in(Hub(name), quantization)
        with FileLock(ready.with_name("lock")):
            ready.unlink(missing_ok=True)
            ready.symlink_to(file)
        return file
    return ready.readlink()


def _cache(name: str) -> Path:
    readable = re.sub(r"\W+", "-", name)[-60:].strip("-")
    return cached_assets_path("runyard", f"models-{CONVERSION_VERSION}", f"{readable}-{_digest(name)}").absolute()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def _gguf_in(source: Source, quantization: str) -> Path:
    files = source.files()
    # A projector is the part of a model that sees images.
    ggufs = sorted(name for name in files if name.endswith(".gguf") and not re.search("mmproj|imatrix", name))
    if ggufs:
        chosen = _choose(list(dict.fromkeys(PART.sub("", name) for name in ggufs)), quantization)
        first, *_ = [source.fetch(name) for name in ggufs if PART.sub("", name) == chosen]
        return first
    if quantization:
        raise ValueError(f"it has no GGUF files, so `:{quantization}` names nothing")
    weights = sorted(name for name in files if re.fullmatch(r"model[^/]*\.safetensors", name))
    if not weights or "config.json" not in files:
        raise FileNotFoundError("it has neither a GGUF file, nor config.json with model.safetensors")
    return _converted(source, [name for name in ("config.json", *TOKENIZER_FILES) if name in files], weights)


def _choose(names: Sequence[str], quantization: str) -> str:
    if len(names) == 1 and not quantization:
        return names[0]
    for wanted in [quantization] if quantization else QUANTIZATIONS:
        ending = re.compile(rf"(^|[-_./]){re.escape(wanted)}(\.gguf)?$", re.IGNORECASE)
        if len(found := [name for name in names if ending.search(name)]) == 1:
            return found[0]
    raise ValueError(f"end its name with `:` and the end of just one of these: {', '.join(names)}")


def _converted(source: Source, small: Sequence[str], weights: Sequence[str]) -> Path:
    from runyard.router.providers.local.convert import Conversion

    # What cannot be converted is refused before its weights are downloaded.
    files = [source.fetch(name) for name in small]
    conversion = Conversion(files[0].parent)
    tensors = [source.fetch(name) for name in weights]
    folder = _cache(source.name)
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in (*files, *tensors)]
    target, partial = folder / f"{_digest(stamps)}.gguf", folder / "partial"
    with FileLock(folder / "lock"):
        if not target.exists():
            say(f"converting {source.name} for llama.cpp, which is done once")
            for outdated in folder.glob("*.gguf"):
                outdated.unlink()
            try:
                conversion.write(tensors, partial)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    return target

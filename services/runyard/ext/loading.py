"""Imports extensions: those of installed packages, and the files and modules that the configuration lists."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from runyard.ext.extension import Extension, ExtensionError
from runyard.ext.text import suggest


def installed(listed: Sequence[str] = ()) -> list[Extension]:
    """Each of `listed` is a module's name or the path of a `.py` file, and holds an `extension`."""
    found = []
    for point in sorted(entry_points(group="runyard.extensions"), key=lambda point: point.name):
        name = f"{point.name!r} ({point.value})"
        if not isinstance(extension := _imported(name, point.load), Extension):
            raise ExtensionError(f"extension {name} is not a runyard.ext.Extension")
        found.append(extension)
    for source in listed:
        load = partial(_import_file, Path(source)) if source.endswith(".py") else partial(_import_module, source)
        if not isinstance(extension := getattr(_imported(source, load), "extension", None), Extension):
            raise ExtensionError(f"extension {source} must set `extension = runyard.ext.Extension(...)`")
        found.append(extension)
    return list({id(extension): extension for extension in found}.values())


def _imported(name: str, load: Callable[[], object]) -> object:
    try:
        return load()
    except (Exception, SystemExit) as error:
        # The first frame after the import machinery's is the extension's own.
        frames = traceback.extract_tb(error.__traceback__)
        own = next((frame for frame in frames if frame.name == "<module>"), None)
        place = f"{own.filename}:{own.lineno}: " if own else ""
        cause = error if isinstance(error, ExtensionError) else f"{type(error).__name__}: {error}"
        raise ExtensionError(f"extension {name} cannot be loaded: {place}{cause}") from error


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ExtensionError("give a file that ends in .py, or a module's name")
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """As Python would import it from its folder, so that it can import its neighbours, and they it."""
    if not path.is_file():
        raise ExtensionError(f"there is no such file{suggest(path.name, (p.name for p in path.parent.glob('*.py')))}")
    path = path.resolve()
    root, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").exists() and root != root.parent:
        root, names = root.parent, [root.name, *names]
    # Last, so that a file such as `email.py` cannot take the place of a library.
    if str(root) not in sys.path:
        sys.path.append(str(root))
    importlib.invalidate_caches()
    top = root / names[0] / "__init__.py" if path.parent != root else path
    known = importlib.util.find_spec(names[0]) if names[0].isidentifier() else None
    if known and known.origin and Path(known.origin).resolve() == top:
        return importlib.import_module(".".join(names))
    # Its own name is taken, so it gets another.
    alias = f"runyard_extension_{hashlib.sha256(bytes(top)).hexdigest()[:12]}"
    if alias not in sys.modules:
        spec = importlib.util.spec_from_file_location(alias, top)
        assert spec and spec.loader
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[alias])
        except BaseException:
            del sys.modules[alias]
            raise
    return importlib.import_module(".".join([alias, *names[1:]]))

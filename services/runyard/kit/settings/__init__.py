"""Reads `runyard.yaml`, with `${VAR}` expansion and `RUNYARD_*` overrides."""

import difflib
import json
import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from runyard.kit.errors import StartupError
from runyard.kit.settings.auth import AuthSettings
from runyard.kit.settings.core import CoreSettings
from runyard.kit.settings.credentials import CredentialSettings
from runyard.kit.settings.retrieval import RetrievalSettings
from runyard.kit.settings.router import RouterSettings
from runyard.kit.text_files import no_break_hint

DEFAULT_FILE = Path("runyard.yaml")
MAX_FILE_VALUES = 200_000
VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")

# Inside YAML's own {...}, a variable's braces would be syntax, so they are masked while the file is parsed.
BRACED, MASKED = re.compile(rb"\$\{(\w+(?::-[^}\n]*)?)\}"), "$\ue000\\1\ue001".encode()
UNMASK = {0xE000: "{", 0xE001: "}"}


class Settings(RetrievalSettings, CredentialSettings, RouterSettings, AuthSettings, CoreSettings):
    pass


def settings_file(path: Path | None = None) -> Path | None:
    """The file given, else the one in RUNYARD_CONFIG, else `runyard.yaml` if there is one."""
    if path is None and os.environ.get("RUNYARD_CONFIG"):
        return Path(os.environ["RUNYARD_CONFIG"])
    return DEFAULT_FILE if path is None and DEFAULT_FILE.exists() else path


def load_settings(path: Path | None = None) -> Settings:
    path = settings_file(path)
    values = _read(path) if path else {}
    sources = [str(path)] if path else []
    sources += [name for name in sorted(os.environ) if _override(values, name)]
    try:
        return Settings.model_validate(values, context=path.parent if path else None)
    except ValidationError as error:
        problems = "; ".join(
            ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")]))
            for problem in error.errors()
        )
        raise StartupError(f"{', '.join(sources)}: {problems}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        values = YAML(typ="safe", pure=True).load(BRACED.sub(MASKED, path.read_bytes()))
        if not isinstance(values, dict | None):
            raise StartupError(f"{path}: expected keys and values, such as `data_dir: .runyard`")
        return dict(_expanded(values or {}, path))
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None
    except MarkedYAMLError as error:
        # The library's text goes on to quote values, which may be secrets.
        problem = str(error.problem).partition(" with value")[0]
        raise StartupError(
            f"{path}:{error.problem_mark.line + 1}: {problem}{no_break_hint(path.read_bytes())}"
        ) from None
    except (YAMLError, ValueError) as error:
        raise StartupError(f"{path}: {str(error).splitlines()[0]}; it must be YAML, saved as UTF-8") from None
    except RecursionError:
        raise StartupError(f"{path}: values nest too deeply") from None


def _expanded(values: Any, path: Path) -> Any:
    # YAML aliases can make a small file stand for a huge one.
    budget = iter(range(MAX_FILE_VALUES))

    def variable(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        value = os.environ.get(name, default)
        if value is None:
            raise StartupError(f"{path}: the environment variable {name} is not set")
        return value or default or ""

    def expand(value: Any) -> Any:
        if next(budget, None) is None:
            raise StartupError(f"{path}: more than {MAX_FILE_VALUES} values")
        if isinstance(value, dict):
            return {expand(key): expand(item) for key, item in value.items()}
        if isinstance(value, list):
            return [expand(item) for item in value]
        return VARIABLE.sub(variable, value.translate(UNMASK)) if isinstance(value, str) else value

    return expand(values)


def _override(values: dict[str, Any], name: str) -> bool:
    """Applies one environment variable, if it is a setting or a misspelling of one."""
    text = os.environ[name]
    *sections, key = parts = name.removeprefix("RUNYARD_").lower().split("__")
    if not name.startswith("RUNYARD_") or not text:
        return False
    if not sections and not difflib.get_close_matches(parts[0], Settings.model_fields, cutoff=0.85):
        return False
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    try:
        values[key] = json.loads(text) if text[0] in "[{" else text
    except ValueError:
        values[key] = text
    if parts == ["data_dir"]:
        values[key] = Path(text).expanduser().absolute()
    return True

"""Writes docs/configuration.md from the settings' own descriptions."""

import json
import typing
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from runyard.kit.settings import Settings

INTRODUCTION = """\
# Configuration

Look here for any setting and its default. All are optional. Runyard reads the file that `--config` or `RUNYARD_CONFIG`
names, or else `runyard.yaml` in the current folder.

```yaml
database_url: postgresql://runyard@${DATABASE_HOST:-localhost}/runyard
limits: {max_steps: 20}
```

- `${VAR}` and `${VAR:-default}` in a value come from the environment, and `$${VAR}` stands for itself.
- `RUNYARD_GRPC__LISTEN` overrides `grpc.listen`, and so on for any key. Write a list or a mapping as JSON.
- A relative path is read from the configuration file's folder.
- One gRPC message may be 64 MiB at most.

This page is generated from the settings by `make gen`.
"""


def section_in(annotation):
    """The settings class within an annotation, and how a key steps into it."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, ""
    for argument in typing.get_args(annotation):
        if found := section_in(argument):
            return found[0], {list: "[]", dict: ".NAME"}.get(typing.get_origin(annotation), "") + found[1]
    return None


def default_of(field):
    if field.is_required():
        return "required"
    default = to_jsonable_python(field.get_default(call_default_factory=True))
    return "" if default in (None, "", [], {}) else f"`{json.dumps(default)}`".replace('"', "")


def declarer(section, name):
    """The class that declares a field, which several sections may inherit."""
    return next(base for base in section.__mro__ if name in vars(base).get("__annotations__", {}))


def rows(section, prefix, listed):
    """An inherited field is described once. `listed` has the prefix under which each one was."""
    inherited = {}
    for name in section.model_fields:
        if (first := listed.setdefault((declarer(section, name), name), prefix)) != prefix:
            inherited[name] = first
    for first in dict.fromkeys(inherited.values()):
        names = ", ".join(f"`{name}`" for name in inherited if inherited[name] == first)
        yield f"{prefix}*", "", f"{names}: as for `{first.removesuffix('.')}`."
    for name, field in section.model_fields.items():
        if name in inherited:
            continue
        inner, description = section_in(field.annotation), " ".join((field.description or "").split())
        if description or not inner:
            yield f"{prefix}{name}", "" if inner else default_of(field), description.replace("|", "\\|")
        if inner:
            yield from rows(inner[0], f"{prefix}{name}{inner[1]}.", listed)


def page():
    groups = {"General": []}
    for key, default, description in rows(Settings, "", {}):
        top = key.split(".")[0].removesuffix("[]")
        heading = f"`{top}`" if section_in(Settings.model_fields[top].annotation) else "General"
        groups.setdefault(heading, []).append(f"| `{key}` | {default} | {description} |\n")
    table = "| Key | Default | Meaning |\n|---|---|---|\n"
    return INTRODUCTION + "".join(f"\n## {heading}\n\n{table}{''.join(lines)}" for heading, lines in groups.items())


if __name__ == "__main__":
    (Path(__file__).resolve().parent.parent / "docs" / "configuration.md").write_text(page())

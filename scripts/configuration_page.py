"""Writes docs/configuration.md from the settings' own descriptions."""

import json
import typing
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from runyard.kit.settings import Settings

INTRODUCTION = """\
# Configuration

Everything is optional. Runyard reads the file that `--config` or `RUNYARD_CONFIG` names, or else `runyard.yaml` in the
current folder. An unknown key is an error that names the nearest known one.

```yaml
database_url: postgresql://runyard@${DATABASE_HOST:-localhost}/runyard
redis_url: redis://localhost
providers:
  ollama: {api: openai-chat, base_url: "http://localhost:11434/v1"}
models:
  default: [ollama/qwen3]
model_limits:
  ollama/qwen3: {context_window: 4096}
limits: {max_steps: 20}
```

- `${VAR}` and `${VAR:-default}` in a value come from the environment, and `$${VAR}` stands for itself.
- `RUNYARD_GRPC__LISTEN` overrides `grpc.listen`, and so on for any key. Write a list or a mapping as JSON.
- A relative path is read from the configuration file's folder.
- Telemetry follows the standard `OTEL_*` variables, and is exported only if they name an endpoint.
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


def rows(section, prefix=""):
    for name, field in section.model_fields.items():
        inner, description = section_in(field.annotation), " ".join((field.description or "").split())
        if description or not inner:
            default = (
                "required" if field.is_required() else to_jsonable_python(field.get_default(call_default_factory=True))
            )
            shown = "" if inner or default in (None, "", [], {}) else f"`{json.dumps(default)}`".replace('"', "")
            yield f"{prefix}{name}", shown.replace("`required`", "required"), description.replace("|", "\\|")
        if inner:
            yield from rows(inner[0], f"{prefix}{name}{inner[1]}.")


def page():
    groups = {"General": []}
    for key, default, description in rows(Settings):
        top = key.split(".")[0].removesuffix("[]")
        heading = f"`{top}`" if section_in(Settings.model_fields[top].annotation) else "General"
        groups.setdefault(heading, []).append(f"| `{key}` | {default} | {description} |\n")
    table = "| Key | Default | Meaning |\n|---|---|---|\n"
    return INTRODUCTION + "".join(f"\n## {heading}\n\n{table}{''.join(lines)}" for heading, lines in groups.items())


if __name__ == "__main__":
    (Path(__file__).resolve().parent.parent / "docs" / "configuration.md").write_text(page())

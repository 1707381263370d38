"""Source code, JSON and YAML, each under its file's name."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File
from runyard.retrieval.formats.text import decode

# Numbers stay as they were written, and an object is its pairs, so that a repeated key loses nothing.
_JSON = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=tuple, strict=False)
_NEXT_VALUE = re.compile(r"\S")


def read_code(file: File) -> list[Section]:
    return [Section(decode(file), file.name)]


def read_json(file: File) -> list[Section]:
    """A line for each value, with its whole path, so that any chunk can be read alone."""
    text, lines, size, position = decode(file), [], 0, 0
    try:
        while found := _NEXT_VALUE.search(text, position):
            value, position = _JSON.raw_decode(text, found.start())
            for line in _lines(value, ""):
                size += len(line)
                file.check_unpacked(size)
                lines.append(line)
            lines.append("")
    except json.JSONDecodeError as error:
        file.notice(f"it is not strict JSON, so it was read as text: {error}")
        return [Section(text, file.name)]
    return [Section("\n".join(lines), file.name)]


def _lines(value: object, path: str) -> Iterator[str]:
    if isinstance(value, tuple) and value:
        for key, inner in value:
            yield from _lines(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value:
        for index, inner in enumerate(value):
            yield from _lines(inner, f"{path}[{index}]")
    else:
        shown = value if isinstance(value, str) else "{}" if value == () else json.dumps(value)
        yield f"{path}: {shown}" if path else shown


def read_yaml(file: File) -> list[Section]:
    """As written, with its comments and unexpanded aliases. Only escapes, such as `"caf\\xE9"`, are spelt out."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    text, pieces, position = decode(file), [], 0
    # A template is not YAML yet, and is still worth reading.
    with suppress(YAMLError):
        for token in YAML(typ="safe", pure=True).scan(text) if "\\" in text else ():
            if getattr(token, "style", "") == '"':
                pieces += [text[position : token.start_mark.index], f'"{token.value}"']
                position = token.end_mark.index
    return [Section("".join([*pieces, text[position:]]), file.name)]

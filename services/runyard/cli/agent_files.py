"""Agent files: YAML documents mapped onto agent.proto, with the line of every field kept for errors."""

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.compat import StringIO
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarstring import LiteralScalarString, walk_tree

from runyard.cli.command import Mistake
from runyard.cli.durations import parse_duration
from runyard.ext.text import parse_json, suggest
from runyard.kit.text_files import no_break_hint
from runyard.v1.agent_pb2 import Agent, Webhook
from runyard.v1.agents_pb2 import ApplyRequest

MAX_FILE_BYTES = 2**20
# Aliases can make a small file stand for a huge one.
MAX_VALUES, MAX_TEXT = 200_000, 16 * MAX_FILE_BYTES
KINDS = {"Agent": "agents", "Trigger": "triggers"}
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Text that an agent with an input schema reads as JSON, so it may be written as an object.
JSON_INPUTS = ("runyard.v1.Example.input", "runyard.v1.PastCall.result", "runyard.v1.Trigger.input")
NULL, MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
JSON_TAGS = [f"tag:yaml.org,2002:{kind}" for kind in ("null", "bool", "int", "float")]


class AgentFiles:
    """`request` holds all that the files declare. Any fault raises one Mistake that lists them all."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.request = ApplyRequest()
        # `FILE:LINE` by request path, such as `agents[0].tools[1]`.
        self._places: dict[str, str] = {}
        self._faults: list[str] = []
        for path in paths:
            found = sorted(file for file in path.rglob("*") if file.suffix.lower() in (".yaml", ".yml"))
            for file in found if path.is_dir() and found else [path]:
                self._read(file)
        if self._faults:
            raise Mistake(*dict.fromkeys(self._faults))

    def locate(self, faults: Mapping[str, str]) -> list[str]:
        """Names the file, line and field of faults that the server gave by request path."""
        return [self._located(path, fault) for path, fault in faults.items()]

    def _located(self, path: str, fault: str) -> str:
        enclosing = [path[: step.start()] for step in re.finditer(r"[.\[]|$", path[:500])]
        place = next((self._places[outer] for outer in reversed(enclosing) if outer in self._places), "")
        field = path.partition(".")[2].replace("_schema_json", "_schema")
        return ": ".join(filter(None, [place, field, fault]))

    def _read(self, path: Path) -> None:
        self._file, self._values, self._text = path, 0, 0
        self._yaml = YAML(typ="safe", pure=True)
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        try:
            if len(data) > MAX_FILE_BYTES:
                raise Mistake(f"{path}: an agent file may hold at most {MAX_FILE_BYTES >> 20} MiB")
            documents = [node for node in self._yaml.compose_all(data) if node.tag != NULL]
            if not documents:
                self._faults.append(f"{path}: it declares no agent or trigger")
            for document in documents:
                self._declare(document)
        except MarkedYAMLError as error:
            self._faults.append(f"{path}:{error.problem_mark.line + 1}: not YAML: {error.problem}{no_break_hint(data)}")
        except YAMLError as error:
            self._faults.append(f"{path}: {str(error).splitlines()[0]}; it must be YAML, saved as UTF-8")
        except RecursionError:
            self._faults.append(f"{path}: values nest too deeply")

    def _declare(self, document: Node) -> None:
        place = f"{self._file}:{document.start_mark.line + 1}"
        try:
            entries = self._entries(document)
        except ValueError as error:
            self._faults.append(f"{place}: {error}")
            return
        key, kind = entries.pop("kind", (document, None))
        if kind is None or (name := str(kind.value).capitalize()) not in KINDS:
            given = f", not {kind.value[:40]!a}" if isinstance(kind, ScalarNode) else ""
            self._faults.append(f"{self._file}:{key.start_mark.line + 1}: kind: it must be Agent or Trigger{given}")
            return
        declared = getattr(self.request, KINDS[name])
        path = f"{KINDS[name]}[{len(declared)}]"
        self._places[path] = place
        self._fill(declared.add(), entries, path)

    def _fill(self, message: Any, entries: Mapping[str, tuple[Node, Node]], parent: str) -> None:
        fields = {field.name.removesuffix("_json"): field for field in message.DESCRIPTOR.fields}
        fields.pop("version", None)
        for name, (key, node) in entries.items():
            field = fields.get(name)
            path = f"{parent}.{field.name if field else name}"
            self._places[path] = f"{self._file}:{key.start_mark.line + 1}"
            try:
                if field is None:
                    raise ValueError(f"unknown key{suggest(name, fields)}")
                if field.containing_oneof and (other := message.WhichOneof(field.containing_oneof.name)):
                    raise ValueError(f"it cannot be given together with {other}")
                self._set(message, field, node, path)
            except ValueError as error:
                self._faults.append(self._located(path, str(error)))

    def _set(self, message: Any, field: FieldDescriptor, node: Node, path: str) -> None:
        target = getattr(message, field.name)
        if node.tag == NULL:
            # A key with nothing after it means the default, but `webhook:` has nothing more to say.
            if isinstance(target, Webhook):
                target.SetInParent()
        elif isinstance(target, MutableMapping):
            target.update({name: self._scalar(value) for name, (_, value) in self._entries(node).items()})
        elif field.is_repeated:
            for index, item in enumerate(node.value if isinstance(node, SequenceNode) else [node]):
                self._places[f"{path}[{index}]"] = f"{self._file}:{item.start_mark.line + 1}"
                if field.message_type:
                    self._fill(target.add(), self._entries(item), f"{path}[{index}]")
                else:
                    target.append(self._scalar(item))
        elif isinstance(target, Duration):
            target.FromTimedelta(parse_duration(self._scalar(node)))
        elif field.message_type:
            target.SetInParent()
            self._fill(target, self._entries(node), path)
        elif not isinstance(node, ScalarNode) and (field.name.endswith("_json") or field.full_name in JSON_INPUTS):
            setattr(message, field.name, json.dumps(self._json(node), ensure_ascii=False))
        elif isinstance(message, Webhook):
            message.secret = _from_environment(self._scalar(node))
        else:
            setattr(message, field.name, _typed(self._scalar(node), type(target)))

    def _count(self, node: Node) -> None:
        self._values += 1
        self._text += len(node.value)
        if self._values > MAX_VALUES or self._text > MAX_TEXT:
            raise Mistake(f"{self._file}: its aliases expand past {MAX_VALUES} values or {MAX_TEXT >> 20} MiB")

    def _scalar(self, node: Node) -> str:
        """The text as it was typed, so that `1.10` and `no` stay what they are."""
        self._count(node)
        if not isinstance(node, ScalarNode):
            raise ValueError("expected one value; put text that holds `: `, `[` or `{` in quotes")
        return str(node.value)

    def _entries(self, node: Node) -> dict[str, tuple[Node, Node]]:
        self._count(node)
        if not isinstance(node, MappingNode):
            raise ValueError("expected keys and values")
        merged: dict[str, tuple[Node, Node]] = {}
        own: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            if key.tag == MERGE:
                for base in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = self._entries(base) | merged
            elif (name := self._scalar(key)) in own:
                self._faults.append(f"{self._file}:{key.start_mark.line + 1}: {name}: it is given twice")
            else:
                own[name] = key, value
        return merged | own

    def _json(self, node: Node) -> Any:
        if isinstance(node, MappingNode):
            return {name: self._json(value) for name, (_, value) in self._entries(node).items()}
        self._count(node)
        if isinstance(node, SequenceNode):
            return [self._json(item) for item in node.value]
        value = self._yaml.constructor.construct_object(node) if node.tag in JSON_TAGS else node.value
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"JSON cannot hold {node.value}")
        return value


def _from_environment(text: str) -> str:
    """Only a secret is expanded: anywhere else, `${NAME}` could hand the environment to a model."""
    if not (match := re.fullmatch(r"\$\{(\w+)\}", text)):
        return text
    if not os.environ.get(match[1]):
        raise ValueError(f"the environment variable {match[1]} is not set")
    return os.environ[match[1]]


def _typed(text: str, kind: type) -> Any:
    try:
        return BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number, such as 0.5"}[kind]
        raise ValueError(f"expected {expected}, not {text[:40]!r}") from None


def as_written(message: Message) -> dict[str, Any]:
    """Its fields as a file has them: JSON stands as data, under a name with no `_json`."""
    values, written = json_format.MessageToDict(message, preserving_proto_field_name=True), {}
    for field, value in message.ListFields():
        if field.name.endswith("_json"):
            written[field.name.removesuffix("_json")] = _parsed(value)
        elif field.message_type and field.message_type.name in ("Example", "PastTurn", "PastCall"):
            written[field.name] = list(map(as_written, value)) if field.is_repeated else as_written(value)
        elif field.name != "version":
            written[field.name] = values[field.name]
    return written


def to_yaml(agent: Agent) -> str:
    """An agent as a file that `runyard apply` reads."""
    document = {"kind": "Agent", **as_written(agent)}
    walk_tree(document, {"\n": _as_block})
    text, yaml = StringIO(), YAML()
    yaml.width = 120
    yaml.dump(document, text)
    return str(text.getvalue())


def _as_block(text: str) -> str:
    """A block has no escapes, so text with control characters stays in quotes."""
    return LiteralScalarString(text) if re.sub("[\n\t]", "", text).isprintable() else text


def _parsed(text: str) -> Any:
    try:
        value = parse_json(text)
    except ValueError:
        return text  # A draft need not be valid, nor the arguments that a model wrote.
    return value if isinstance(value, dict) else text

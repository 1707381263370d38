"""What a plan looks like, and the checks that it must pass."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from runyard.ext.output import mismatch
from runyard.ext.text import dump_json, parse_json, suggest
from runyard.ext.turns import joined
from runyard.v1.message_pb2 import ToolDefinition
from runyard.v1.run_pb2 import PlanStep

MAX_STEPS = 50

_ID = "[A-Za-z0-9_-]{1,64}"
_PLACEHOLDER = re.compile(rf"\{{\{{\s*({_ID})\s*\}}\}}")
_STEP = {
    "id": {"type": "string"},
    "description": {"type": "string"},
    "uses": {"type": "string", "description": "The tool that does it. Leave it out for a step that you do yourself."},
    "arguments": {"type": "object", "description": "The tool's. {{ID}} in a string stands for that step's result."},
    "after": {"type": "array", "items": {"type": "string"}, "description": "The ids of steps that must end first."},
}
_STEPS = {
    "type": "array",
    "maxItems": MAX_STEPS,
    "items": {"type": "object", "properties": _STEP, "required": ["id", "description"], "additionalProperties": False},
}
PLAN_TOOL = ToolDefinition(
    name="make_plan",
    description="Runs a plan and gives every step's result. Steps that do not wait for each other run at once.",
    input_schema_json=dump_json({"type": "object", "properties": {"steps": _STEPS}, "required": ["steps"]}),
)


@dataclass(frozen=True)
class Step:
    id: str
    description: str
    uses: str
    after: list[str]
    arguments: dict[str, Any]

    @property
    def shown(self) -> PlanStep:
        return PlanStep(id=self.id, description=self.description, uses=self.uses, after=self.after)

    def filled_arguments(self, results: Mapping[str, str], schema_json: str) -> str:
        """A result that is the whole of an argument is read as JSON, unless the argument is meant to be text."""
        properties = parse_json(schema_json or "{}").get("properties", {})
        filled = self._filled(self.arguments, results)
        for name, value in self.arguments.items():
            kind = properties[name].get("type") if isinstance(properties.get(name), dict) else None
            if kind not in (None, "string") and isinstance(value, str) and _PLACEHOLDER.fullmatch(value):
                with suppress(ValueError):
                    filled[name] = parse_json(filled[name])
        return dump_json(filled, sort_keys=True)

    def as_task(self, results: Mapping[str, str]) -> str:
        given = [(f"Result of {name}", results[name]) for name in self.after]
        return joined([("Task", self.description), *given])

    def _filled(self, value: Any, results: Mapping[str, str]) -> Any:
        if isinstance(value, str):
            return _PLACEHOLDER.sub(lambda match: results.get(match[1], match[0]), value)
        if isinstance(value, dict):
            return {key: self._filled(item, results) for key, item in value.items()}
        return [self._filled(item, results) for item in value] if isinstance(value, list) else value


def read_plan(text: str, means: Collection[str], finished: Collection[str], spare_calls: int) -> list[list[Step]]:
    """The steps, in waves that can each run at once. Raises ValueError with what the model must put right."""
    if problem := mismatch(PLAN_TOOL.input_schema_json, text):
        raise ValueError(problem)
    written = parse_json(text)["steps"]
    known = {*finished, *(item["id"] for item in written)}
    steps: dict[str, Step] = {}
    for item in written:
        name, uses, arguments = item["id"], item.get("uses", ""), item.get("arguments", {})
        if not re.fullmatch(_ID, name) or name in steps:
            raise ValueError(f"the id {name[:80]!r} must be unique, and made of letters, digits, `_` and `-`")
        if uses and uses not in means:
            raise ValueError(f"step {name!r} uses {uses[:80]!r}, which is not one of your tools{suggest(uses, means)}")
        mentioned = _PLACEHOLDER.findall(dump_json([item["description"], arguments]))
        after = list(dict.fromkeys([*item.get("after", []), *mentioned]))
        if unknown := [other for other in after if other not in known]:
            raise ValueError(f"step {name!r} needs {unknown[0][:80]!r}, which is no step")
        steps[name] = Step(name, item["description"], uses, after, arguments)
    if sum(not step.uses for step in steps.values()) > max(spare_calls, 0):
        raise ValueError(f"at most {max(spare_calls, 0)} steps can do without a tool (limits.max_steps)")
    return _waves(steps)


def _waves(steps: Mapping[str, Step]) -> list[list[Step]]:
    order = TopologicalSorter({name: [a for a in step.after if a in steps] for name, step in steps.items()})
    try:
        order.prepare()
    except CycleError as error:
        raise ValueError(f"steps wait for each other: {' -> '.join(error.args[1])}") from None
    waves = []
    while ready := order.get_ready():
        waves.append([step for name, step in steps.items() if name in ready])
        order.done(*ready)
    return waves

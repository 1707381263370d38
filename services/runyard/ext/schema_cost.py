"""Estimates the work of a schema check before it begins, since the library cannot be interrupted.

Branches that refer to one definition multiply, so two kilobytes of schema can ask for years.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any
from urllib.parse import unquote

# Of subschemas that the estimate itself looks at.
MAX_VISITS = 100_000
# A bound that is this low needs no closer look.
FEW_STEPS = 20_000
# Keywords whose schemas apply to the value itself, to any of its items, and to any of its members.
_ON_ITSELF = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_ON_ITEMS = ("items", "additionalItems", "unevaluatedItems", "contains")
_ON_MEMBERS = ("additionalProperties", "unevaluatedProperties", "propertyNames")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# These go through the keywords beside them again.
_REVISITING = ("unevaluatedProperties", "unevaluatedItems")
_ANY_ITEM, _ANY_MEMBER = ("item",), ("member",)


def _schemas(held: Any) -> list[dict[str, Any]]:
    return [each for each in (held if isinstance(held, list) else [held]) if isinstance(each, dict)]


def _named(node: dict[str, Any], keyword: str) -> dict[str, Any]:
    return held if isinstance(held := node.get(keyword), dict) else {}


def _part_named(whole: Any, word: str) -> Any:
    return whole[int(word) if isinstance(whole, list) else word]


def _size(value: Any) -> int:
    return 1 + (len(value) // 64 if isinstance(value, str) else len(value) if isinstance(value, dict | list) else 0)


class SchemaCost:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._root, self._resources = schema, [schema]
        self._anchors: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self._parts, self._may_repeat = 0, False
        unseen: list[Any] = [schema]
        while unseen:
            self._parts += 1
            if isinstance(node := unseen.pop(), dict):
                self._may_repeat |= not node.keys().isdisjoint((*_REFERENCES, *_REVISITING))
                for keyword in node.keys() & {"$id", "id", "$anchor", "$dynamicAnchor"}:
                    if isinstance(name := node[keyword], str):
                        self._anchors[name.rpartition("#")[2]].append(node)
                        self._resources += [node] if keyword in ("$id", "id") and node is not schema else []
            unseen += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()

    def of(self, value: Any) -> float:
        """About the most times that a keyword could meet a part of the value. It takes the value a level at a time."""
        if not self._may_repeat and (most := self._parts * len(repr(value))) <= FEW_STEPS:
            return most
        steps = visits = 0
        # By name or index: the size of this level's parts, and the subschemas for them, each with its repeats.
        sizes: Counter[object] = Counter({None: _size(value)})
        given: dict[object, list[tuple[dict[str, Any], int]]] = {None: [(self._root, 1)]}
        level = [value]
        while given:
            nodes, on_any, on_one = {}, Counter[int](), Counter[int]()
            for key, entries in given.items():
                repeats = Counter[int]()
                unseen = [(node, times, frozenset[int]()) for node, times in entries]
                while unseen:
                    node, times, above = unseen.pop()
                    if (visits := visits + 1) > MAX_VISITS:
                        return math.inf
                    if id(node) not in above:
                        nodes[id(node)] = node
                        repeats[id(node)] += times
                        listed = [each for word in ("enum", "required") if (each := node.get(word))]
                        steps += times * (sizes[key] + sum(map(_size, listed)) * (1 + sizes[key] * _compares(node)))
                        times *= 1 if node.keys().isdisjoint(_REVISITING) else 2
                        above |= {id(node)}
                        inner = list(self._on_itself(node))
                        visits += len(above) // 8 + len(inner) + ("$ref" in node) * len(self._resources)
                        unseen += ((each, times, above) for each in inner)
                for each, times in repeats.items():
                    if isinstance(key, tuple):
                        on_any[each] += times
                    else:  # No part has two names.
                        on_one[each] = max(on_one[each], times)
            level, sizes = _next_level(level)
            given = defaultdict(list)
            for each, times in (on_any + on_one).items():
                for key, held in _on_parts(nodes[each], sizes):
                    visits += 1
                    if sizes[key]:
                        given[key] += ((node, times) for node in _schemas(held))
        return steps

    def _on_itself(self, node: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for keyword, held in node.items():
            if keyword in _ON_ITSELF:
                yield from _schemas(held)
            elif keyword in ("dependentSchemas", "dependencies"):
                yield from _schemas(list(_named(node, keyword).values()))
            elif keyword in _REFERENCES and isinstance(held, str):
                yield from self._targets(held)

    def _targets(self, reference: str) -> Iterator[dict[str, Any]]:
        """All that it might mean, which is one thing unless the schema bundles several."""
        address, _, fragment = reference.partition("#")
        if (fragment := unquote(fragment)) and not fragment.startswith("/"):
            yield from self._anchors.get(fragment, ())
            return
        path = [word.replace("~1", "/").replace("~0", "~") for word in fragment.split("/")[1:]]
        name = address.rpartition("/")[2]
        named = [each for each in self._resources if name and str(each.get("$id", each.get("id"))).endswith(name)]
        for resource in named or self._resources:
            with suppress(LookupError, TypeError, ValueError):
                yield from _schemas(reduce(_part_named, path, resource))


def _compares(node: dict[str, Any]) -> bool:
    """The library looks a text up at once, and compares anything else with each option."""
    return isinstance(options := node.get("enum"), list) and set(map(type, options)) - {str, type(None)} != set()


def _next_level(level: list[Any]) -> tuple[list[Any], Counter[object]]:
    parts, sizes = [], Counter[object]()
    for whole in level:
        if isinstance(whole, dict | list):
            kind, keyed = (_ANY_MEMBER, whole.items()) if isinstance(whole, dict) else (_ANY_ITEM, enumerate(whole))
            for key, part in keyed:
                sizes[key] += (size := _size(part))
                sizes[kind] += size
                parts.append(part)
    return parts, sizes


def _on_parts(node: dict[str, Any], sizes: Counter[object]) -> Iterator[tuple[object, Any]]:
    properties = _named(node, "properties")
    yield from ((name, properties[str(name)]) for name in properties.keys() & sizes.keys())
    yield _ANY_MEMBER, list(_named(node, "patternProperties").values())
    for keyword, held in node.items():
        if keyword in ("prefixItems", "items") and isinstance(held, list):
            yield from enumerate(held)
        elif keyword in _ON_ITEMS or keyword in _ON_MEMBERS:
            yield _ANY_ITEM if keyword in _ON_ITEMS else _ANY_MEMBER, held

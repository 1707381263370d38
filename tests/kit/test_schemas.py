import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.ext.schemas import compile_schema, fitted, schema_problems
from runyard.ext.text import dump_json, parse_json


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "dict"},
        {"$ref": "http://127.0.0.1:9/schema"},
        {"$ref": "#/title", "title": "x"},
        {"$ref": "#/title/x", "title": "x"},
        {"properties": {"a": {"$dynamicRef": "#no"}}},
        [],
    ],
)
def test_a_schema_that_could_not_be_applied_is_refused(schema):
    with pytest.raises(ValueError, match=r"(?i)schema"):
        compile_schema(json.dumps(schema))


def test_problems_are_short_and_name_their_place():
    schema = json.dumps({"properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}})
    problems = schema_problems(schema, {"a": "x" * 10**6})
    assert (list(problems), len(problems["$.a"]) < 400, "integer" in problems["$.a"]) == (["$.a"], True, True)
    assert list(schema_problems('{"items": {"maxLength": 1}}', parse_json(r'["\ud800", "\ud800x", "xx"]'))) == [
        "$[1]",
        "$[2]",
    ]


def test_hostile_values_cannot_stall_a_check():
    assert schema_problems('{"pattern": "^(a|a)*$"}', "a" * 80 + "!")
    assert schema_problems('{"items": {"type": "string"}}', [1] * 500_000)
    assert not schema_problems('{"uniqueItems": true}', [{"a": [number]} for number in range(50_000)])


def doubling(reference, naming=lambda _: {}):
    steps = {f"a{n}": {"allOf": [{"$ref": reference(n + 1)}] * 2} for n in range(50)} | {"a50": {"type": "array"}}
    return {"$ref": reference(0), "$defs": {name: step | naming(name) for name, step in steps.items()}}


@pytest.mark.parametrize(
    "schema",
    [
        doubling("#/$defs/a{}".format),
        doubling("#a{}".format, lambda name: {"$anchor": name}),
        doubling("urn:x:a{}".format, lambda name: {"$id": f"urn:x:{name}"}),
        {"allOf": [{"items": {"$ref": "#"}}, {"prefixItems": [{"$ref": "#"}]}]},
    ],
)
def test_a_schema_whose_branches_multiply_cannot_stall_a_check(schema):
    value = json.loads("[" * 50 + "]" * 50)
    assert "too many branches" in schema_problems(json.dumps(schema), fitted(json.dumps(schema), value))["$"]


def test_a_deep_tree_is_still_checked():
    child = {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
    schema, tree = json.dumps({"type": "object", "properties": {"left": child, "right": child}}), None
    for _ in range(60):
        tree = {"left": tree, "right": {"left": None}}
    assert schema_problems(schema, tree) == {}
    assert list(schema_problems(schema, tree | {"right": 1})) == ["$.right"]


@pytest.mark.parametrize("text", ["NaN", "1e999", "[" * 65 + "]" * 65, "[" * 10**5, "9" * 5000, ""], ids=len)
def test_json_past_its_limits_is_a_value_error(text):
    with pytest.raises(ValueError, match=r"."):
        parse_json(text)


@given(
    st.recursive(
        st.integers() | st.text() | st.none(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)
    )
)
def test_json_round_trips_exactly(value):
    assert parse_json(dump_json(value)) == value


def test_a_lone_surrogate_becomes_text_that_protobuf_can_carry():
    assert dump_json(parse_json('"\\ud800 \\ud83d\\ude00"')) == '"\ufffd 😀"'

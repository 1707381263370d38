"""A near-miss with one reading is taken. One that would take a guess is not."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.ext.schemas import fitted, schema_problems
from runyard.v1 import tool_pb2 as pb
from tests.tool.calling import result

LINE = {"type": "object", "properties": {"unit_count": {"type": "integer"}}, "additionalProperties": False}
ORDER = json.dumps(
    {
        "type": "object",
        "$defs": {"Line": LINE},
        "properties": {
            "id": {"type": "integer"},
            "amount": {"type": "number"},
            "rush": {"type": "boolean"},
            "code": {"type": "string"},
            "state": {"enum": ["open", "Done", "done"]},
            "size": {"enum": [1, 2]},
            "tags": {"type": "array", "items": {"type": "string"}},
            "lines": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/Line"}}, {"type": "null"}]},
            "either": {"type": ["integer", "array"]},
            "labels": {"type": "object", "additionalProperties": {"type": "string"}},
        },
        "additionalProperties": False,
    }
)


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        ({"id": "5"}, {"id": 5}),
        ({"id": " -5.0 "}, {"id": -5}),
        ({"id": str(2**53 + 1), "amount": str(2**53 + 1)}, {"id": 2**53 + 1, "amount": 2**53 + 1}),
        ({"amount": "12.50", "rush": "False"}, {"amount": 12.5, "rush": False}),
        ({"code": 1042}, {"code": "1042"}),
        ({"state": "Open ", "size": "2"}, {"state": "open", "size": 2}),
        ({"tags": "red"}, {"tags": ["red"]}),
        ({"tags": '["red", 7]'}, {"tags": ["red", "7"]}),
        ({"lines": '[{"unitCount": "2"}]'}, {"lines": [{"unit_count": 2}]}),
        ({"lines": {"unit_count": 2}}, {"lines": [{"unit_count": 2}]}),
        ({"code": None, "lines": None, "state": None}, {"lines": None}),
        ({"ID": "5"}, {"id": 5}),
        ({"arguments": {"id": "5"}}, {"id": 5}),
        ('{"id": 5}', {"id": 5}),
    ],
)
def test_one_reading_is_taken(given, taken):
    before = json.dumps(given)
    assert json.dumps(fitted(ORDER, given)) == json.dumps(taken)
    assert json.dumps(given) == before


@pytest.mark.parametrize(
    "given",
    [
        *({"id": text} for text in ("5.5", "1,000", "1.000", "007", "5 or 6", "", "five", "0x10", True, 5.5)),
        *({"amount": text} for text in ("12,50", "$5", "5%", "NaN", "1e999")),
        *({"rush": text} for text in ("maybe", "", 2)),
        {"code": 1.10},
        {"code": True},
        {"state": "DONE"},
        {"state": "opened"},
        {"tags": "red, green"},
        {"tags": "['red']"},
        {"either": "5"},
        {"labels": {"team": None}},
        {"id": 5, "ID": 6},
        {"identifier": 5},
    ],
    ids=json.dumps,
)
def test_a_guess_is_not_made(given):
    assert json.dumps(fitted(ORDER, given)) == json.dumps(given)
    assert schema_problems(ORDER, given)


KEYS = st.sampled_from([*json.loads(ORDER)["properties"], "ID", "arguments", "unitCount"])
LEAVES = st.sampled_from(["5", "[1]", "{}", "null", "open", "true", 5, 1.5, True, None])


@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3)))
def test_what_fits_is_left_alone(value):
    once = fitted(ORDER, value)
    if not schema_problems(ORDER, once):
        assert fitted(ORDER, once) is once


@pytest.mark.parametrize(
    "text",
    [
        '{"id": "5", "code": "a,}\\nb"}',
        '```json\n{"id": 5, "code": "a,}\nb",\n}\n```',
        json.dumps('{"id": 5, "code": "a,}\\nb"}'),
        '{"arguments": {"id": 5, "code": "a,}\\nb", "Who": "bob"}}',
    ],
)
async def test_what_is_shown_is_what_goes_out(start_mesh, endpoint, text):
    schema = {"properties": {"id": {"type": "integer"}, "code": {"type": "string"}}, "required": ["id"]}
    tools = {"http": [endpoint.tool(input_schema=schema, bind={"who": "user"})]}
    peer = (await start_mesh("tool", tools=tools)).peer("ann")
    shown = (await peer.tool.PrepareCall(pb.PrepareCallRequest(tool="refund", arguments_json=text))).arguments_json
    await result(peer, "refund", shown, prepared=True)
    assert [json.loads(shown)] == endpoint.arguments == [{"id": 5, "code": "a,}\nb", "who": "ann"}]

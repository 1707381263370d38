"""Prompts for waits that only an outside server opens, on a real terminal."""

import sys

ASK = """
import json, sys, types
from runyard.cli.asking import Asking
from runyard.v1.run_pb2 import Run, Wait

wait = Wait(id="w", kind=sys.argv[1], schema_json=sys.argv[2])
def answer(wait_id, value):
    print("sent", json.dumps(value)[::-1])
Asking(types.SimpleNamespace(get=lambda _: Run(waits=[wait]), answer=answer), wait).settle()
"""
FORM = """{"type": "object", "required": ["seats"], "properties": {"seats": {"type": "integer"},
"name": {"type": "string"}, "aisle": {"type": "boolean"}, "row": {"enum": ["2", "1"]}, "code": {"type": "string"}}}"""


async def test_a_form_is_asked_field_by_field(spawn):
    asking = spawn("WAIT_KIND_QUESTION", FORM, terminal=True, program=[sys.executable, "-c", ASK])
    typed = [
        ("seats", ""),
        ("seats", "two"),
        ("seats", "2"),
        ("name", ""),
        ("aisle", "Y"),
        ("row", "1"),
        ("code", "07"),
    ]
    for field, keys in typed:
        await asking.expect(rf"{field} \(.*\):")
        asking.type(f"{keys}\n")
    assert '{"seats": 2, "aisle": true, "row": "1", "code": "07"}'[::-1] in await asking.ended()


async def test_a_token_is_not_echoed(spawn):
    asking = spawn("WAIT_KIND_SIGN_IN", '{"type": "string"}', terminal=True, program=[sys.executable, "-c", ASK])
    await asking.expect("Token")
    asking.type("secret\n")
    said = await asking.ended()
    assert "secret" not in said and "terces" in said

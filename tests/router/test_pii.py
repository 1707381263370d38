import json
import re
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.kit.identity import ROOT, Caller
from runyard.router.pii import Redactor
from runyard.router.redaction import MOST_ON_A_THREAD, Redaction
from runyard.v1.message_pb2 import Message, Part, ToolCall
from runyard.v1.router_pb2 import Completion

PERSONAL = {
    "EMAIL": ["ann.lee+shop@mail.example.co.uk", "o'brien@example.com", "jörg@müller.de", "ann%40example.com"],
    "PHONE": [
        "+1 (415) 555-0132",
        "415-555-0132",
        "(555) 123-4567",
        "415.555.0132",
        "4155550132",
        "+44 20 7946 0958",
        "+33 6 12 34 56 78",
        "+4915112345678",
        "0044 20 7946 0958",
        "020 7946 0958",
        "06 12 34 56 78",
    ],
    "CARD": ["4111 1111 1111 1111", "5555-5555-5555-4444", "3782 822463 10005", "４１１１１１１１１１１１１１１１"],
    "IBAN": ["GB82 WEST 1234 5698 7654 32", "DE89370400440532013000", "be68\u00a05390\u00a00754\u00a07034"],
    "SSN": ["536-22-1234", "123 45 6789"],
    "IP": ["203.0.113.7", "2001:db8::8a2e:370:7334", "2001:0db8:85a3:0000:0000:8a2e:0370:7334"],
}
VALUES = [(kind, value) for kind, values in PERSONAL.items() for value in values]
HARMLESS = [
    "4111 1111 1111 1112",
    "GB82 WEST 1234 5698 7654 33",
    "000-12-3456",
    "999.1.1.1",
    "version 1.2.3.4.5 of left-pad@1.3.0",
    "2026-12-31T09:40:15Z, 01.02.2026 10:30, 2026-01-02 03:04:05",
    "1798710015 or 1798710015123",
    "$1,234,567.89 and 0.4111111111111111",
    "std::vector and items[1::2]",
    "550e8400-e29b-41d4-a716-446655440000",
    "order 123456789, 17 * 23 + 1200",
]


def new():
    return Redactor(b"key", ROOT)


@pytest.mark.parametrize("frame", ["{}", "Use {}.", "({}) then", "请用{}谢谢", "a,{},b", "to:{} 7 times", "**{}**"])
def test_each_kind_is_replaced_whole(frame):
    for kind, value in VALUES:
        assert re.sub(r"_[a-s]{10}]", "]", new().redact(frame.format(value))) == frame.format(f"[{kind}]")


@pytest.mark.parametrize("text", HARMLESS)
def test_lookalikes_are_left_alone(text):
    assert new().redact(text) == text


def test_nine_bare_digits_are_an_ssn_only_after_a_label():
    assert new().redact('{"ssn": "536221234"}') == new().redact('{"ssn": "536-22-1234"}') != '{"ssn": "536221234"}'


def test_a_placeholder_follows_the_value_and_the_caller():
    assert new().redact("Ann@Example.com (415) 555-0132") == new().redact("ann@example.com +14155550132")
    assert new().redact("ann@example.com") != new().redact("bob@example.com")
    others = Redactor(b"key", Caller("default", "bob", ROOT.role, "bob")), Redactor(b"other", ROOT)
    assert new().redact("ann@example.com") not in [other.redact("ann@example.com") for other in others]


def test_json_escapes_hide_nothing():
    text = "line\njörg@müller.de\t4111\u00a01111\u00a01111\u00a01111"
    twice = json.dumps(json.dumps(text)).replace("@", "\\u0040")
    assert json.loads(json.loads(new().redact(twice))) == new().redact(text)


fragments = st.sampled_from(
    [*(value for _, value in VALUES), *HARMLESS, *" \n,.-+(@\\n7", "SSN: ", "536221234", "word "]
)


@given(st.lists(fragments, max_size=8).map("".join), st.integers(1, 9))
def test_a_stream_is_masked_as_the_whole_text_is_however_it_is_cut(text, size):
    redactor, pieces = new(), [text[start : start + size] for start in range(0, len(text), size)]
    streamed = "".join(map(redactor.mask, pieces)) + redactor.flush()
    assert streamed == new().redact(text)
    finished = redactor.finish(Completion(message=Message(parts=[Part(text=piece) for piece in pieces]))).message
    assert "".join(part.text for part in finished.parts) == streamed


def test_plain_words_stream_at_once():
    redactor = new()
    assert [redactor.mask(piece) for piece in ["Write to ", "ann@exa", "mple.org"]] == ["Write to ", "", ""]


def test_calls_get_real_values_with_or_without_the_brackets():
    redactor = new()
    placeholder = redactor.redact("ann@example.com")
    arguments = json.dumps([placeholder, f"to {placeholder[1:-1]}", "[EMAIL_aaaaaaaaaa]"])
    written = Completion(message=Message(parts=[Part(tool_call=ToolCall(arguments_json=arguments))]))
    call = redactor.finish(written).message.parts[0].tool_call
    assert json.loads(call.arguments_json) == ["ann@example.com", "to ann@example.com", "[EMAIL_aaaaaaaaaa]"]


@pytest.mark.parametrize("length", [1, MOST_ON_A_THREAD])
async def test_a_text_of_any_length_is_searched_once_for_each_user(length, monkeypatch):
    text, bob = "." * length + " Ann@example.com or ann@example.com", Caller("default", "bob", ROOT.role, "bob")
    expected, placeholder = new().redact(text), new().redact("ann@example.com")
    async with aclosing(Redaction(SimpleNamespace(placeholder_keys=[b"key"]))) as redaction:
        assert (await redaction.of_texts([text], bob))[0] != [expected]
        assert (await redaction.of_texts([text, text], ROOT))[0] == [expected, expected]
        monkeypatch.delattr(Redactor, "each")
        again, redactor = await redaction.of_texts([text], ROOT)
    assert (again, redactor.restore(placeholder)) == ([expected], "Ann@example.com")

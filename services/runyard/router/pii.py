"""Keeps personal data from a model, and out of what it writes, while tools still get the real values."""

import hashlib
import hmac
import json
import re
from collections.abc import Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from runyard.ext.text import parse_json
from runyard.kit.messages import PLACEHOLDER_PATTERN
from runyard.router.pii_search import REACH, find, last_break
from runyard.v1.router_pb2 import Completion

# A child process loads this module, and has no need of gRPC.
if TYPE_CHECKING:
    from runyard.kit.identity import Caller

# A schema's numbers are limits, and never personal.
Form: TypeAlias = Literal["text", "json", "schema"]

# Letters alone, so that no placeholder can pass for a number.
_AS_LETTERS = str.maketrans("0123456789", "ghjkmnpqrs")
_PLACEHOLDER = re.compile(rf"(\[)?({PLACEHOLDER_PATTERN})(?(1)\])")
_JSON_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"|[-\d][-+.\deE]*')


class Redacted(NamedTuple):
    text: str
    # By placeholder. It stays packed, which takes a fifth of the memory, until a call needs one.
    values_json: str


class Redactor:
    """Serves one model call. A placeholder is a keyed hash of the caller and the value, so nothing is stored."""

    def __init__(self, key: bytes, caller: "Caller", other_keys: Sequence[bytes] = ()) -> None:
        """Placeholders that were made with `other_keys` turn back too."""
        user = json.dumps([caller.tenant, caller.user]).encode()
        self._keys = [hmac.digest(each, user, "sha256") for each in (key, *other_keys)]
        self.identity = hashlib.sha256(b"".join(self._keys)).digest()
        self._values: dict[str, str] = {}
        self._learnt: list[str] = []
        self._held: list[str] = []
        self._recent = ""

    def redact(self, text: str) -> str:
        pieces, position = [], 0
        for found in find(text):
            digests = (hmac.digest(key, found.normalised.encode(), "sha256") for key in self._keys)
            names = [f"{found.kind}_{digest[:5].hex().translate(_AS_LETTERS)}" for digest in digests]
            for name in names:
                self._values.setdefault(name, found.value)
            pieces += [text[position : found.start], f"[{names[0]}]"]
            position = found.end
        return "".join([*pieces, text[position:]])

    def _redact_json(self, text: str, *, numbers: bool) -> str:
        """JSON stays JSON: a number that is personal data becomes a string."""

        def replace(value: re.Match[str]) -> str:
            if value[0].startswith('"'):
                return self.redact(value[0])
            redacted = self.redact(value[0]) if numbers else value[0]
            return value[0] if redacted == value[0] else f'"{redacted}"'

        try:
            parse_json(text)
        except ValueError:
            return self.redact(text)
        return _JSON_VALUE.sub(replace, text)

    def each(self, texts: Sequence[tuple[Form, str]]) -> list[Redacted]:
        """Redacts each by itself, and learns nothing."""
        results = []
        for form, text in texts:
            alone = copy(self)
            alone._values = {}
            redacted = alone.redact(text) if form == "text" else alone._redact_json(text, numbers=form == "json")
            results.append(Redacted(redacted, json.dumps(alone._values)))
        return results

    def learn(self, results: Iterable[Redacted]) -> None:
        self._learnt += [result.values_json for result in results]

    def mask(self, piece: str) -> str:
        """What can be shown of streamed text. The end is held back for as long as it might grow into personal data."""
        cut = max(0, last_break(self._recent + piece, len(self._recent)) - len(self._recent))
        self._recent = (self._recent + piece)[-REACH:]
        settled = ""
        if cut:
            settled, self._held = "".join([*self._held, piece[:cut]]), []
        self._held.append(piece[cut:])
        return settled and self.redact(settled)

    def flush(self) -> str:
        """The rest of the text. The next piece starts a new stream."""
        rest, self._held, self._recent = "".join(self._held), [], ""
        return self.redact(rest)

    def finish(self, written: Completion) -> Completion:
        """The model's answer, with its text as it was streamed and real values in its calls."""
        answer = Completion()
        answer.CopyFrom(written)
        message, answer.refusal = answer.message, self.redact(written.refusal)
        texts = [part for part in message.parts if part.text]
        whole = "".join(part.text for part in texts)
        if (streamed := self.redact(whole)) != whole:  # A value may lie across parts, so they become one.
            texts[0].text = streamed
            for part in texts[1:]:
                part.text = ""
        for part in message.parts:
            if part.HasField("tool_call"):
                part.tool_call.arguments_json = self.restore(part.tool_call.arguments_json)
        return answer

    def restore(self, arguments_json: str) -> str:
        """Puts back the values that this redactor has seen."""
        return _PLACEHOLDER.sub(self._value_of, arguments_json)

    def _value_of(self, placeholder: re.Match[str]) -> str:
        while self._learnt:  # The first way in which a value was written counts.
            self._values |= json.loads(self._learnt.pop())
        value = self._values.get(placeholder[2])
        return json.dumps(value, ensure_ascii=False)[1:-1] if value else placeholder[0]

"""Finds personal data in text. A pattern of bounded reach proposes each value, and a library confirms it."""

import inspect
import ipaddress
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import phonenumbers
import validators

# Latin, Greek and Cyrillic. Scripts that are written without spaces must count as a boundary.
_LETTER = "A-Za-zÀ-ÖØ-öø-ԯḀ-ỿ"
_START, _END = rf"(?<![{_LETTER}\d])(?<!\d\.)", rf"(?![{_LETTER}\d])(?!\.\d)"
_LOCAL_PART = rf"[{_LETTER}\d._%+'-]"
_HEX = "[0-9A-Fa-f]{1,4}"
_GAP = "[ ()./-]{1,3}"
_SSN_LABEL = "(?i:ssn|social)"
# Whose numbers are known without a country code, besides North America's.
_TRUNK_ZERO_REGIONS = ("GB", "DE", "FR", "IN", "AU", "JP")

_LOOKALIKES = str.maketrans(
    dict.fromkeys("\u00a0\u2007\u2009\u202f", " ")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | {chr(ord(plain) + 0xFEE0): plain for plain in "0123456789@+-."}
)
# As JSON, at any depth of nesting, and URLs write characters.
_ESCAPE = re.compile(r"(?<!\\)\\++(?:u([0-9A-Fa-f]{4})|[nrt])|%(40|2[0Bb]|3[Aa])")
_NEVER_INSIDE = re.compile(rf"[^{_LETTER}\d._%+'@:()/\\-]")
_MAY_GO_ON = re.compile(r"[\d+]")
_LABEL = re.compile(_SSN_LABEL)
# No value has a longer stretch without a digit around a space, nor stands further from its label.
REACH = 40

# Their wrapper builds a detailed error for each miss, at ten times the cost of the check.
_is_domain, _is_iban, _is_card = map(inspect.unwrap, (validators.domain, validators.iban, validators.card_number))


def _digits(text: str) -> str:
    digits = re.sub(r"\D", "", text)
    return digits if digits.isascii() else "".join(str(int(digit)) for digit in digits)


def _email(text: str) -> str | None:
    return text.lower() if _is_domain(text.rpartition("@")[2]) else None


def _iban(text: str) -> str | None:
    compact = re.sub("[ -]", "", text).upper()
    return (
        compact if len(compact) >= 15 and compact[:2] in phonenumbers.SUPPORTED_REGIONS and _is_iban(compact) else None
    )


def _ip(text: str) -> str | None:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        return None


def _card(text: str) -> str | None:
    digits = _digits(text)
    return digits if 13 <= len(digits) <= 19 and digits[0] in "23456" and _is_card(digits) else None


def _ssn(text: str) -> str | None:
    """They have no check digit, only ranges that are never issued."""
    digits = _digits(text)
    return digits if re.fullmatch("(?!000|666|9)...(?!00)..(?!0000)....", digits) else None


def _phone(text: str) -> str | None:
    if not 8 <= len(_digits(text)) <= 17:
        return None
    text = re.sub("^00", "+", text)
    national = text.lstrip("(").startswith("0")
    if national and not 10 <= len(_digits(text)) <= 12:
        return None
    for region in _TRUNK_ZERO_REGIONS if national else ("US",):
        try:
            number = phonenumbers.parse(text, region)
        except phonenumbers.NumberParseException:
            continue
        # One that is laid out as a phone number need only have the right length. Other digits must be in service.
        if national or text.isdecimal():
            confirmed = phonenumbers.is_valid_number(number)
        else:
            confirmed = phonenumbers.is_possible_number_with_reason(number) == phonenumbers.ValidationResult.IS_POSSIBLE
        if confirmed:
            return phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.E164)
    return None


class _Kind(NamedTuple):
    name: str
    # Its first group is the value.
    pattern: str
    normalise: Callable[[str], str | None]
    # The pattern may run on into a number or word that follows, so shorter readings are tried too.
    open_ended: bool = False


_KINDS = [
    _Kind(
        "EMAIL",
        rf"(?<!{_LOCAL_PART})[._%+'-]*+({_LOCAL_PART}++@(?:[{_LETTER}\d-]{{1,63}}+\.){{1,8}}[{_LETTER}]{{2,24}})",
        _email,
    ),
    _Kind(
        "IBAN",
        rf"{_START}([A-Za-z]{{2}}[0-9]{{2}}(?:[ -]?[A-Za-z0-9]{{4}}){{2,7}}(?:[ -]?[A-Za-z0-9]{{1,3}})?){_END}",
        _iban,
        open_ended=True,
    ),
    _Kind("IP", rf"{_START}((?:[0-9]{{1,3}}\.){{3}}[0-9]{{1,3}})(?!\.?\d)", _ip),
    _Kind(
        "IP",
        rf"{_START}(?=\w{{4}}:)((?:{_HEX}:){{7}}{_HEX}|(?:{_HEX}:){{1,7}}:(?:{_HEX}(?::{_HEX}){{0,5}})?){_END}",
        _ip,
    ),
    _Kind("CARD", r"(?<![\d+])(?<!\d\.)(\d{13,19}|\d{4}(?:[ .-]{1,3}\d{3,6}){2,4})(?!\d)", _card, open_ended=True),
    _Kind("SSN", rf"{_START}(?<!\d-)(\d{{3}}([ .-])\d\d\2\d{{4}}){_END}(?!-\d)", _ssn),
    _Kind("SSN", rf"{_SSN_LABEL}[^\d\0]{{0,30}}+(\d{{9}}){_END}", _ssn),
    _Kind(
        "PHONE",
        rf"(?<!\d)((?:\+ ?|{_START}00(?=\d{{1,3}} ))\d{{1,15}}+(?:{_GAP}(?:\d{{2,12}}+|\d(?={_GAP}\d))){{0,6}})",
        _phone,
        open_ended=True,
    ),
    _Kind(
        "PHONE",
        rf"{_START}((?:1[ .-]?)?(?:\([2-9]\d\d\) ?|[2-9]\d\d[ .-]?)\d{{3}}[ .-]?\d{{4}})(?!\.?\d)(?![A-Za-wyz])",
        _phone,
    ),
    _Kind(
        "PHONE",
        rf"{_START}(?<!\d[:/-])(?!\d\d[./-]\d\d[./-]\d{{4}})(?=(?:[ ()./-]{{0,3}}\d){{10}})"
        rf"((?:\(0[1-9]\d{{0,3}}\)|0[1-9]\d{{0,9}}+)(?:[ ./-]?\d{{2,8}}+){{0,4}}){_END}",
        _phone,
        open_ended=True,
    ),
]
_PATTERNS = [re.compile(kind.pattern) for kind in _KINDS]


class Found(NamedTuple):
    start: int
    end: int
    kind: str
    # As it was written, without escapes.
    value: str
    # The same however it was written.
    normalised: str


def _readings(kind: _Kind, candidate: str) -> Iterator[str]:
    yield candidate
    if kind.open_ended:
        yield from reversed([candidate[: gap.start()] for gap in re.finditer(r"\b\W", candidate)])


def _search(text: str) -> Iterator[Found]:
    for kind, pattern in zip(_KINDS, _PATTERNS, strict=True):
        position, rest, kept_to = 0, [], 0
        normalise = lru_cache(4096)(kind.normalise)  # Overlapping readings repeat, and a check is slow.
        while match := pattern.search(text, position):
            start = match.start(1)
            position = start + 1
            for value in _readings(kind, match[1]):
                if normalised := normalise(value):
                    position = start + len(value)
                    yield Found(start, position, kind.name, value, normalised)
                    rest += [text[kept_to:start], "\0" * len(value)]
                    kept_to = position
                    break
        # Later kinds must not find a part of this one.
        text = "".join([*rest, text[kept_to:]])


def find(text: str) -> list[Found]:
    """In order, and never overlapping."""
    # Where each escape ends once decoded, and how much shorter the text is by then.
    ends, shrunk = [0], [0]

    def decode(escape: re.Match[str]) -> str:
        shrunk.append(shrunk[-1] + len(escape[0]) - 1)
        ends.append(escape.end() - shrunk[-1])
        return chr(int(escape[1] or escape[2] or "0a", 16))

    def original(position: int) -> int:
        return position + shrunk[bisect_right(ends, position) - 1]

    plain = _ESCAPE.sub(decode, text).translate(_LOOKALIKES)
    return [found._replace(start=original(found.start), end=original(found.end)) for found in sorted(_search(plain))]


def last_break(text: str, start: int) -> int:
    """The last position after `start` at which text can be cut without changing what is found in it, or 0."""
    text = text.translate(_LOOKALIKES)
    for gap in reversed(list(_NEVER_INSIDE.finditer(text, start))):
        recent = max(0, gap.start() - REACH), gap.start() + 1
        if not (_LABEL.search(text, *recent) or (gap[0] == " " and _MAY_GO_ON.search(text, *recent))):
            return gap.end()
    return 0

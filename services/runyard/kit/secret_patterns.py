"""Knows keys and passwords by a file's name and by their own shape. Every pattern takes linear time."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

_DATA = ("", ".json", ".yaml", ".yml", ".toml", ".ini", ".txt", ".csv", ".xlsx")
SECRET_FILES = (
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "ssh_host_*_key"),
    *("*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx"),
    *("*.env", ".env.*", ".envrc", ".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", "*htpasswd", ".git-credentials"),
    *("*.tfstate", "*.tfstate.*", "*.tfvars", "*kubeconfig", "client_secret*.json", "*service?account*.json"),
    *(stem + extension for stem in ("credentials", "secrets", "*.secrets") for extension in _DATA),
    *("secret.y*ml", "secret.json", "passwords.csv", "passwords.xlsx", "*accesskeys.csv"),
)
# Whatever holds one of these is likely to hold other secrets that have no shape to know them by.
KEYS = {
    "a private key": r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:\\[nr]|[\s\"',+|>#]|[\w-]{1,20}: .{0,80}){0,200}+[A-Za-z0-9+/]{20}[A-Za-z0-9+/=\s\\]*"
    r"|PuTTY-User-Key-File-\d: (?s:.*)|AGE-SECRET-KEY-1[A-Z0-9]{58}",
    "an AWS key": r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    "a GitHub or GitLab token": r"\b(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,})",
    "a model provider's key": r"(?<![\w-])(?:sk-(?:ant|proj|svcacct|or)-[\w-]{20,}|(?:sk-|hf_|gsk_)[A-Za-z0-9]{32,})",
    "a Google key": r"\b(?:AIza[\w-]{35}|GOCSPX-[\w-]{28})",
    "a Slack token": r"\bxox[abeprs]-\d[\w-]{16,}|hooks\.slack\.com/services/T\w+/B\w+/\w+",
    "a Stripe or webhook secret": r"\b(?:[sr]k_live_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9+/]{24,}=*)",
    "a package registry's token": r"\b(?:npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{50,})",
    "a SendGrid key": r"\bSG\.[\w-]{22}\.[\w-]{43}",
    "a Runyard key": r"\bry_[\w-]{32,}",
}
_KEYS = {kind: re.compile(pattern, re.ASCII) for kind, pattern in KEYS.items()}
_SAMPLE = re.compile(r"EXAMPLE|(?i:x{8})")
_SECRET_WORD = (
    r"(?:pass(?:word|wd|phrase)|[_.-](?:pass|pwd)|secret|token"
    r"|(?:api|access|secret|private|account)[ _-]?key(?:-data)?)"
)
_SECRET_FIELD = re.compile(rf"{_SECRET_WORD}$", re.IGNORECASE)
# A value is a literal: no `${reference}`, `<placeholder>`, path or call.
_ASSIGNED = r"""
    (?: ["'*]{0,2} [ ]{0,20} (?::=|=>|[:=]) \*{0,2} [ ]{0,20}
        (?: ["'`] ((?![$<{%/]) [^\s"'`]{6,4000}) ["'`]                                       # in quotes
          | ((?![$<{%/]) (?=\S{0,80}\d) (?=\S{0,80}[a-z]) [^\s"'`,;()\[\]]{7,4000}+) (?![(\[])  # letters and digits
        )
      | (?::[ ]|=) ((?![$<{%/]|required|optional|\d+$) [^\s"'`,;.()\[\]]{8,200}+) $          # the rest of its line
    )"""
# These may be harmless, so only the value goes. It is the last group that matched.
_VALUES = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        r"://[^\s:/@]{0,200}:((?![$<{])[^\s/@]{1,200})@",
        r"(?<![\w-])(eyJ[\w-]{10,}+\.eyJ[\w-]{10,}+\.[\w-]{10,})",
        r"\b(?:Bearer|Authorization: Basic) ((?=\S{0,80}\d)[\w.~+/-]{20,}=*)",
    )
]
_SETTING = re.compile(f"{_SECRET_WORD}(?x:{_ASSIGNED})", re.IGNORECASE | re.MULTILINE)


class Secret(NamedTuple):
    start: int
    end: int
    # What it certainly is, or nothing if it only may be a secret.
    kind: str = ""


def is_secret_file(name: str) -> bool:
    base = PurePosixPath(name.replace("\\", "/")).name.lower()
    return not base.endswith(".md") and any(fnmatchcase(base, pattern) for pattern in SECRET_FILES)


def is_secret_field(name: str) -> bool:
    return bool(_SECRET_FIELD.search(name))


def secrets_in(text: str, prose: bool) -> Iterator[Secret]:
    """They may overlap, and come in no order."""
    for kind, pattern in _KEYS.items():
        for found in pattern.finditer(text):
            yield Secret(*found.span(), "" if _SAMPLE.search(found[0]) else kind)
    if re.search(r"^kind: Secret$", text, re.MULTILINE):
        for found in re.finditer(r"^(?:data|stringData):\n((?: .*\n?)+)", text, re.MULTILINE):
            yield Secret(*found.span(1))
    for pattern in _VALUES:
        for found in pattern.finditer(text):
            yield Secret(*found.span(found.lastindex or 0))
    for found in _SETTING.finditer(text):
        start, end = found.span(found.lastindex or 0)
        # In prose, `Wifi password: ...` is written for its readers, and `db_password: ...` or `TOKEN=...` is not.
        if not prose or re.search("[_=]", text[max(found.start() - 1, 0) : start]):
            yield Secret(start, end)

import re
from pathlib import Path

from runyard.kit.identity import ROOT
from runyard.router.pii import Redactor

PAGE = (Path(__file__).parents[2] / "docs/memory.md").read_text()


def test_the_redaction_table_is_true():
    rows, redact = (
        re.findall(r"^\| `([A-Z]+)` \| `(.+?)` \| `(.+?)` \|", PAGE, re.MULTILINE),
        Redactor(b"k", ROOT).redact,
    )
    assert len(rows) == 6
    for kind, redacted, left_alone in rows:
        assert re.fullmatch(rf"\[{kind}_[a-z]{{10}}]", redact(redacted))
        assert redact(left_alone) == left_alone

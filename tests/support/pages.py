"""Snippets from the manual, so that tests run them as they are written."""

import re

from tests.support.servers import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def saved_files(page):
    """The block that follows each "Save this as `NAME`", by that name."""
    text = (ROOT / "docs" / page).read_text()
    return dict(re.findall(r"Save this as\s+`([^`]+)`.*?^```\w+\n(.*?)^```", text, re.DOTALL | re.MULTILINE))

"""Snippets from the manual, so that tests run them as they are written."""

import re

from tests.support.servers import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)

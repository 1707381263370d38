"""Whether a tool call needs a person's approval."""

import re
from urllib.parse import urlsplit

from runyard.ext.conditions import evaluate
from runyard.ext.text import parse_json
from runyard.orchestrator.steps.base import Means
from runyard.v1.message_pb2 import APPROVER_NONE, ToolDefinition

URL = re.compile(r"""https?://[^\s<>"]+""", re.IGNORECASE)


def needs_approval(means: Means, tool: ToolDefinition, arguments_json: str) -> bool:
    if tool.approval == APPROVER_NONE:
        return False
    try:
        arguments = parse_json(arguments_json, means.limits.json_depth)
        if tool.url_argument:
            return not _is_known_url(means, tool, str(arguments.get(tool.url_argument)))
        return not tool.approval_when or evaluate(tool.approval_when, {"args": arguments}) is not False
    except ValueError:
        return True


def _is_known_url(means: Means, tool: ToolDefinition, url: str) -> bool:
    """A URL that the model made up can carry data out. One that it was given cannot."""
    address = urlsplit(url)
    # Parsers disagree on where the host is once a backslash or a login comes before it.
    if (address.hostname or "") in map(str.lower, tool.trusted_hosts) and re.fullmatch(r"[\w.:\[\]-]+", address.netloc):
        return True
    # Whole addresses only, since part of one may name another host. Punctuation may follow one in a sentence.
    typed = URL.findall("\n".join([means.spec.request.input, *means.totals.user_texts]))
    if url in typed or any(each.startswith(url) and not each[len(url) :].strip(".,;:!?)]}'`*") for each in typed):
        return True
    return url in means.totals.found_urls

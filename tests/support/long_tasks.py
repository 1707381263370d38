"""A model that reads numbered pages until it has them all, and a summariser that keeps every fact that it is shown."""

import json
import re
from itertools import pairwise

from tests.support.provider import call

FACT = re.compile(r"FACT-\w+")


def page(number, size):
    """With a fact at each end and one in the middle."""
    filler = f"words of page {number}. " * (size // 34)
    return f"FACT-{number} {filler[: size // 2]} FACT-{number}b {filler[: size // 2]} FACT-{number}c"


def facts_in(body):
    return set(FACT.findall(json.dumps(body)))


def facts_of(pages):
    return {f"FACT-{number}{place}" for number in range(pages) for place in ("", "b", "c")}


def is_summary(body):
    return 'label="transcript"' in str(body["messages"][-1]["content"])


def summarising(script):
    return lambda body: " ".join(["So far:", *sorted(facts_in(body))]) if is_summary(body) else script(body)


def reader(pages, tool="read"):
    def script(body):
        read = max((int(fact[5:-1]) for fact in facts_in(body) if re.fullmatch(r"FACT-\d+c", fact)), default=-1) + 1
        return call(tool, page=read) if read < pages else "All read."

    return summarising(script)


def share_that_extend(requests):
    """Of all requests but the first, summaries included."""
    extending = [
        after.get("tools") == before.get("tools") and after["messages"][: len(before["messages"])] == before["messages"]
        for before, after in pairwise(requests)
    ]
    return sum(extending) / len(extending)

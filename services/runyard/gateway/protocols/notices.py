"""What a person is told where a protocol has no means of its own."""

import re
from collections.abc import Sequence

from starlette.requests import Request

from runyard.ext.text import parse_json
from runyard.gateway.upstream import Upstream
from runyard.v1 import message_pb2 as kinds
from runyard.v1.run_pb2 import APPROVAL_KIND_UNKNOWN_OUTCOME, Wait

RESTARTED = "\n\n[The text above is void. The answer starts again.]\n\n"
UNHEARD = "\n\n[This answers an earlier request. Your last message has not reached the agent.]"


def public_url(upstream: Upstream, request: Request) -> str:
    """With no slash at its end."""
    return upstream.settings.http.public_url or str(request.base_url).rstrip("/")


def run_link(base_url: str, run_id: str) -> str:
    return f"{base_url}/#/runs/{run_id}"


def options_of(wait: Wait) -> list[str]:
    schema = parse_json(wait.schema_json or "{}")
    return [option for option in schema.get("enum", []) if isinstance(option, str)]


def describe(wait: Wait) -> str:
    """One wait in words. Arguments are left to the console, where a model's text cannot pass for Runyard's."""
    name = "`" + re.sub(r"[`\s]+", " ", wait.name) + "`"
    match wait.kind:
        case kinds.WAIT_KIND_QUESTION:
            return "\n- ".join([wait.prompt, *options_of(wait)])
        case kinds.WAIT_KIND_APPROVAL if wait.approval.kind == APPROVAL_KIND_UNKNOWN_OUTCOME:
            return f"A call to {name} may or may not have taken effect. It waits for a person to check and decide."
        case kinds.WAIT_KIND_APPROVAL:
            whose = "a reviewer's" if wait.approval.approver == kinds.APPROVER_REVIEWER else "your"
            return f"{f'A call to {name}' if wait.name else 'The next step'} waits for {whose} approval."
        case kinds.WAIT_KIND_SIGN_IN:
            return f"This waits for you to sign in to {name}" + (f": {wait.url}" if wait.url else ".")
        case kinds.WAIT_KIND_EVENT:
            return f"This waits for the event {name}."
        case kinds.WAIT_KIND_TIMER:
            return f"This waits until {wait.expire_time.ToJsonString()}."
    return f"This waits for the result of {name}."


def waiting(base_url: str, waits: Sequence[Wait]) -> str:
    """What waits, and where to see it. The link names the run and the first wait, for a client that sends it back."""
    link = f"{run_link(base_url, waits[0].run_id)}?wait={waits[0].id}"
    return "\n\n".join([*dict.fromkeys(map(describe, waits)), f"See the console: {link}"])

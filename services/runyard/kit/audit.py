"""The audit log."""

import time

from sqlalchemy import Connection

from runyard.ext.text import dump_json
from runyard.kit.identity import Caller
from runyard.kit.ids import new_id
from runyard.kit.sql import column_text
from runyard.kit.tables import audit_log


def audit(connection: Connection, caller: Caller, action: str, target: str, **details: str | float | bool) -> None:
    """Records a change in the transaction that makes it. The log outlives erasure, so give names, never content."""
    if caller.user != caller.actor:
        details["for_user"] = caller.user
    if caller.key_id:
        details |= {"by_key": caller.key_id, "by_key_name": caller.key_name}
    connection.execute(
        audit_log.insert(),
        {
            "id": new_id("aud"),
            "tenant": caller.tenant,
            "created_at": time.time(),
            "actor": caller.actor,
            "action": action,
            "target": column_text(target),
            "details_json": dump_json(details),
        },
    )

"""Ids."""

import hashlib
import json
import secrets
import time


def new_id(prefix: str) -> str:
    """Unguessable, and sorts by the time at which it was made."""
    return f"{prefix}_{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"


def first_id(prefix: str, since: float) -> str:
    """Sorts before every id made since then, and after all earlier ones."""
    return f"{prefix}_{min(max(0, round(since * 1e6)), 16**14 - 1):014x}"


def derived_id(prefix: str, *parts: str | int) -> str:
    """The same for the same parts, so that a repeat of an action finds the first."""
    return f"{prefix}_{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]}"


def key_hash(secret: str) -> str:
    """API keys are long and random, so a fast hash is enough."""
    return hashlib.sha256(secret.encode()).hexdigest()

"""Webhook signatures by the Standard Webhooks scheme, so that any of its libraries works at the other end."""

import base64
import hmac

SECRET_PREFIX = "whsec_"
# Decoding drops stray characters, so little may be left of a secret that was never meant as base64.
MIN_DECODED_BYTES = 12


def _decoded(secret: str) -> bytes:
    """The key that the scheme's libraries make of a secret, or nothing."""
    try:
        return base64.b64decode(secret.removeprefix(SECRET_PREFIX) + "==")
    except ValueError:
        return b""


def _signatures(secret: str, webhook_id: str, timestamp: str, body: bytes, min_decoded: int) -> list[str]:
    """A `whsec_` secret is base64. Any other signs both as it stands and decoded, since either may be meant."""
    decoded = _decoded(secret)
    keys = [decoded] if secret.startswith(SECRET_PREFIX) else [secret.encode(), decoded]
    signed = f"{webhook_id}.{timestamp}.".encode() + body
    digests = (hmac.digest(key, signed, "sha256") for key in (keys if len(decoded) >= min_decoded else keys[:1]))
    return [f"v1,{base64.b64encode(digest).decode()}" for digest in digests]


def sign_webhook(secret: str, webhook_id: str, timestamp: str, body: bytes) -> str:
    """The `webhook-signature` header."""
    return " ".join(_signatures(secret, webhook_id, timestamp, body, 1))


def is_signed(header: str, secret: str, webhook_id: str, timestamp: str, body: bytes) -> bool:
    expected = _signatures(secret, webhook_id, timestamp, body, MIN_DECODED_BYTES)
    offered = header.encode().split(maxsplit=20)
    return any(hmac.compare_digest(ours.encode(), theirs) for ours in expected for theirs in offered)


def can_sign(secret: str) -> bool:
    """HMAC pads its key with zeros, so a key of nothing else is the empty one."""
    return any(_decoded(secret) if secret.startswith(SECRET_PREFIX) else secret.encode())

"""Webhook signatures by the Standard Webhooks scheme, so that any of its libraries works at the other end."""

import base64
import hmac

SECRET_PREFIX = "whsec_"


def sign_webhook(secret: str, webhook_id: str, timestamp: str, body: bytes) -> str:
    """The `webhook-signature` header. A `whsec_` secret is base64; any other is used as it stands."""
    encoded = secret.removeprefix(SECRET_PREFIX)
    key = base64.b64decode(encoded + "==") if encoded != secret else secret.encode()
    digest = hmac.digest(key, f"{webhook_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


def can_sign(secret: str) -> bool:
    """Decoding drops stray characters, so a secret made of them would sign as an empty one does."""
    try:
        return sign_webhook(secret, "", "", b"") != sign_webhook("", "", "", b"")
    except ValueError:
        return False

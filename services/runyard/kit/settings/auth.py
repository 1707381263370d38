"""Settings for credentials and the HTTP listener."""

from pydantic import SecretStr

from runyard.kit.settings.base import Section
from runyard.kit.settings.core import Address


class Auth(Section):
    admin_key: SecretStr | None = None
    """The root key. By default one is made in `data_dir`."""
    mesh_secret: SecretStr | None = None
    """Signs calls between services, so all must share it. By default one is made in `data_dir`."""
    accepted_mesh_secrets: list[SecretStr] = []
    """Also accepted from other services, while the secret is being rotated."""


class Http(Section):
    listen: Address = "127.0.0.1:8080"
    """Where this process serves `/metrics`, and the gateway if it runs here."""


class AuthSettings(Section):
    auth: Auth = Auth()
    http: Http = Http()

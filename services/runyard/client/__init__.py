"""The Python client. Requests and replies are the protobuf messages of `runyard.v1`."""

from runyard.client import changes
from runyard.client.calls import RunArguments
from runyard.client.clients import AsyncClient, Client
from runyard.client.connection import Tls
from runyard.client.errors import RunyardError
from runyard.client.view import RunView

__all__ = ["AsyncClient", "Client", "RunArguments", "RunView", "RunyardError", "Tls", "changes"]

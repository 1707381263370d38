"""Who is calling."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from runyard.kit.errors import NotFound
from runyard.v1.access_pb2 import ROLE_ADMIN, ROLE_AUTHOR, ROLE_REVIEWER, ROLE_UNSPECIFIED, Role

MAX_NAME_LENGTH = 256
DEFAULT_TENANT = "default"


class Viewpoint(NamedTuple):
    """A replay or a test reads in this user's place, and recalls nothing that was saved after this moment."""

    user: str
    role: Role.ValueType
    moment: float


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str
    user: str
    role: Role.ValueType
    # Whose credential it is. It differs from `user` when a service or admin key acts for someone.
    actor: str
    root: bool = False
    # Another Runyard service makes the call on this caller's behalf.
    mesh: bool = False
    # Of the API key that made the call, for the audit log.
    key_id: str = field(default="", compare=False)
    key_name: str = field(default="", compare=False)
    # The call is made for a replay or a test.
    apart: Viewpoint | None = None

    @property
    def reader(self) -> "Caller":
        """Whose documents, memories and bound values it has. Its credentials, costs and records stay its own."""
        return replace(self, user=self.apart.user, role=self.apart.role) if self.apart else self

    @property
    def is_admin(self) -> bool:
        return self.role == ROLE_ADMIN

    @property
    def reviews(self) -> bool:
        return self.role in (ROLE_REVIEWER, ROLE_ADMIN)

    @property
    def writes_agents(self) -> bool:
        return self.role in (ROLE_AUTHOR, ROLE_ADMIN)

    def subject(self, named: str) -> str:
        """The user whose data a request is about: the caller, unless an admin names another."""
        if named and named != self.user and not self.is_admin:
            raise NotFound("USER_NOT_FOUND", f"no user {named!r}")
        return named or self.user


ROOT = Caller(DEFAULT_TENANT, "root", ROLE_ADMIN, "root", root=True)
# Given to RPCs that check a proof of their own.
NOBODY = Caller("", "", ROLE_UNSPECIFIED, "")


def runyard_in(tenant: str) -> Caller:
    """Runyard itself, for what it does unasked, such as expiry and retention."""
    return Caller(tenant, "runyard", ROLE_ADMIN, "runyard")


def serves(tenants: Sequence[str], tenant: str) -> bool:
    """Whether a `tenants` setting covers a tenant."""
    return tenant in tenants or "*" in tenants

"""`runyard keys` and `runyard users`."""

from datetime import UTC, datetime
from typing import Annotated, Literal

import typer

from runyard.cli.command import Exit, LimitOption, Mistake, Session, YesOption, command, new_group
from runyard.cli.durations import parse_duration
from runyard.cli.output import cell, confirm, every, report, table
from runyard.cli.terminal import note
from runyard.v1 import admin_pb2 as pb
from runyard.v1.access_pb2 import Role

commands = new_group()
keys = new_group("Create, list and revoke API keys, and rotate the data key.", commands, "keys")
users = new_group("See who you are, and erase a user.", commands, "users")

Tenant = Annotated[str, typer.Option(help="By default, yours. Only the root key may name another.")]


@command(keys, "list")
def list_keys(session: Session, tenant: Tenant = "", limit: LimitOption = None) -> None:
    """List keys. Their secrets are not stored."""
    found = every(session, session.client.admin.ListApiKeys, pb.ListApiKeysRequest(tenant=tenant))
    table(session, found, "id tenant user role create_time expire_time revoke_time name", limit)


@command(keys)
def create(
    session: Session,
    user: Annotated[str, typer.Option(help="Whose key it is.")],
    role: Literal["member", "reviewer", "author", "service", "admin"] = "member",
    tenant: Tenant = "",
    name: Annotated[str, typer.Option(help="What it is for.")] = "",
    expires_in: Annotated[str, typer.Option(help="Such as 12h or 90d. By default, never.")] = "",
) -> None:
    """Make a key and print its secret, this once."""
    request = pb.CreateApiKeyRequest(tenant=tenant, user=user, role=Role.Value(f"ROLE_{role.upper()}"), name=name)
    if expires_in:
        try:
            request.expire_time.FromDatetime(datetime.now(UTC) + parse_duration(expires_in))
        except ValueError as error:
            raise Mistake(f"--expires-in: {error}") from None
    reply = session.client.call(session.client.admin.CreateApiKey, request)
    note(f"Key {reply.key.id}, for {user} as {role} of {reply.key.tenant}. Its secret is shown this once.")
    report(session, reply, reply.secret)


@command(keys)
def revoke(session: Session, key_id: str) -> None:
    """Stop a key everywhere within ten seconds, open streams included."""
    key = session.client.call(session.client.admin.RevokeApiKey, pb.RevokeApiKeyRequest(id=key_id))
    report(session, key, f"Revoked {key.id}")


@command(keys)
def rotate(session: Session) -> None:
    """Seal all stored secrets under a new data key, and delete the old one. API keys stay as they are."""
    reply = session.client.call(session.client.admin.RotateDataKey, pb.RotateDataKeyRequest())
    report(session, reply, f"The data key is new. Stored values that were sealed anew: {reply.resealed}")


@command(users)
def whoami(session: Session) -> None:
    """Show whom the credential stands for."""
    caller = session.client.call(session.client.admin.WhoAmI, pb.WhoAmIRequest())
    report(session, caller, f"{caller.user}, {cell(caller, 'role')} of {caller.tenant}")


@command(users)
def erase(session: Session, user: str, yes: YesOption = False) -> None:
    """Remove a user's runs, conversations, memories, documents and keys."""
    confirm(f"Erase all that is stored of {user}?", yes)
    reply = session.client.call(session.client.admin.EraseUser, pb.EraseUserRequest(user=user))
    later = "when a server next runs" if session.one_off else "in the background"
    report(session, reply, f"Erased {user}" if reply.finished else f"Erasing {user} goes on {later}")
    raise typer.Exit(Exit.WAITING if session.one_off and not reply.finished else Exit.OK)

"""`runyard connections`."""

from typing import Annotated

import typer

from runyard.cli.command import Session, UserOption, command, new_group, read_text
from runyard.cli.output import report, table
from runyard.v1 import tool_pb2 as pb

commands = new_group()
connections = new_group("List, make and revoke sign-ins to other systems.", commands, "connections")


@command(connections, "list")
def list_connections(session: Session, user: UserOption = "") -> None:
    """List the systems that you can sign in to, and where you have."""
    session.user = user
    table(session, session.client.connections(), "credential state connect_time scopes", None)


@command(connections)
def start(session: Session, credential: str, user: UserOption = "") -> None:
    """Print the issuer's page to sign in at."""
    session.user = user
    url = session.client.start_sign_in(credential)
    after = "If the console does not finish it, give the address where you land to `runyard connections finish`."
    report(session, pb.StartSignInResponse(url=url), f"{url}\n{after}")


@command(connections)
def finish(
    session: Session,
    address: Annotated[str, typer.Argument(help="Where the browser landed, or - to read standard input.")],
    user: UserOption = "",
) -> None:
    """Finish a sign-in without the console."""
    session.user = user
    connection = session.client.finish_sign_in(read_text(address).strip())
    report(session, connection, f"Connected to {connection.credential}")


@command(connections)
def revoke(session: Session, credential: str, user: UserOption = "") -> None:
    """Delete your tokens for a system, and ask its issuer to revoke them."""
    session.user = user
    at_issuer = session.client.revoke_connection(credential)
    caveat = "" if at_issuer else ". The issuer did not confirm, so remove Runyard's access there too."
    report(session, pb.RevokeConnectionResponse(revoked_at_issuer=at_issuer), f"Revoked {credential}{caveat}")

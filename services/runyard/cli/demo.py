"""`runyard demo`."""

import sys
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from runyard.cli.addresses import advertised
from runyard.cli.agent_files import AgentFiles
from runyard.cli.command import Session, command, new_group
from runyard.cli.connect import one_off_mesh
from runyard.cli.folders import Walk
from runyard.cli.follow import Follower
from runyard.cli.ingest import find_files, upload_all
from runyard.cli.output import every, report
from runyard.cli.serve import console_link, serve_until_stopped
from runyard.cli.talk import see_through
from runyard.cli.terminal import note, write
from runyard.client import Client
from runyard.kit.folder import MESH_SECRET_FILE, ROOT_KEY_FILE, FolderBusy, stored_secret
from runyard.kit.mesh_tokens import MeshTokens
from runyard.kit.settings import Settings
from runyard.kit.settings.router import RouterSettings
from runyard.mesh import SERVICES
from runyard.v1.orchestrator_pb2 import ListRunsRequest
from runyard.v1.retrieval_pb2 import ShareCollectionRequest
from runyard.v1.run_pb2 import RUN_STATE_SUCCEEDED, RUN_STATE_WAITING

commands = new_group()
EXAMPLES = Path(__file__).parent / "examples"
COLLECTION = "handbook"
# Each run is made unless the folder has one in that state already.
RUNS = [
    ("support", "How many days do I have to return a bike?", RUN_STATE_SUCCEEDED),
    ("accountant", "Use the calculator to work out 1234 * 5678.", RUN_STATE_SUCCEEDED),
    ("follow-up", "How long is the warranty on an e-bike battery?", RUN_STATE_WAITING),
]


@command(commands)
def demo(
    session: Session,
    data_dir: Annotated[Path, typer.Option(help="The demo's own data folder.")] = Path(".runyard-demo"),
    browser: Annotated[bool, typer.Option(help="Open the console, on a terminal.")] = True,
    serve: Annotated[bool, typer.Option(help="Go on serving until Ctrl-C.")] = True,
) -> None:
    """Fill a separate data folder with example agents, documents and runs, and open the console."""
    session.settings = settings = _apart(session.settings, data_dir)
    if not advertised(data_dir):
        with suppress(FolderBusy), one_off_mesh(settings) as mesh, Client(mesh.grpc_address, mesh.root_key) as client:
            session.client = client
            _fill(session)
    note(f"\nCommands reach the demo with RUNYARD_DATA_DIR={data_dir}")

    def open_console(address: str) -> None:
        if session.json or not sys.stdout.isatty():
            facts = {"console": f"http://{address}/", "key_file": str(data_dir / ROOT_KEY_FILE)}
            report(session, facts, "Console: {console} (sign in with the key in {key_file})".format(**facts))
            return
        link = console_link(settings, address, MeshTokens(stored_secret(data_dir / MESH_SECRET_FILE), []))
        write(f"Console (the link works once): {link}")
        if browser:
            # A text browser would hold the terminal until it is closed.
            threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()

    if address := advertised(data_dir).get("gateway"):
        note("The demo is being served already.")
        open_console(address)
    elif serve:
        note("Ctrl-C stops the demo.")
        serve_until_stopped(settings, SERVICES, lambda process: open_console(process.http_address))


def _apart(settings: Settings, data_dir: Path) -> Settings:
    """Takes only the user's models, so that the demo never touches their stores, tools or webhooks."""
    models = {name: getattr(settings, name) for name in (*RouterSettings.model_fields, "embedding")}
    any_port = {"listen": "127.0.0.1:0"}
    return Settings.model_validate({**models, "data_dir": data_dir, "grpc": any_port, "http": any_port})


def _fill(session: Session) -> None:
    client = session.client
    note(f"Adding the example documents and agents from {EXAMPLES}")
    upload_all(client, find_files([EXAMPLES / "documents"], Walk(), prune=False), COLLECTION, {})
    client.call(client.retrieval.ShareCollection, ShareCollectionRequest(collection=COLLECTION, shared=True))
    client.call(client.agents.Apply, AgentFiles([EXAMPLES / "agents.yaml"]).request)
    for agent, question, state in RUNS:
        if not next(every(session, client.orchestrator.ListRuns, ListRunsRequest(agent=agent, state=state)), None):
            note(f"\n{agent}: {question}", "cyan")
            see_through(session, Follower(session, asking=False), client.start(question, agent=agent))

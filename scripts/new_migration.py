"""Writes the next migration, from the difference between the history so far and the tables in the code."""

import importlib
import subprocess
import sys
from pathlib import Path

from alembic import autogenerate
from alembic.migration import MigrationContext
from sqlalchemy import Connection, create_engine

from runyard.kit.sql import metadata
from runyard.kit.sql.formats import FORMAT, MIGRATIONS
from runyard.kit.sql.migrate import upgrade

SERVICES = Path(__file__).resolve().parent.parent / "services"
TEMPLATE = '''"""{title}."""

import sqlalchemy as sa
from alembic import op

revision = "{revision}"
down_revision = {previous!r}
# The release before this one goes on using the database, so drop or rename only what that release has stopped using.
oldest_reader = {previous!r}


def upgrade() -> None:
    {operations}
'''


def differences(connection: Connection):
    for path in SERVICES.glob("runyard/**/*.py"):
        if "= Table(" in path.read_text():
            importlib.import_module(".".join(path.relative_to(SERVICES).with_suffix("").parts))
    # Each database makes the index of trigrams in its own way, which no table's definition can say.
    options = {"include_name": lambda name, *_: not (name or "").startswith("run_trigrams")}
    return autogenerate.produce_migrations(MigrationContext.configure(connection, opts=options), metadata).upgrade_ops


def main(name: str) -> None:
    with create_engine("sqlite://").begin() as connection:
        upgrade(connection)
        code = autogenerate.render_python_code(differences(connection))
    revision = f"{int(FORMAT) + 1:04}"
    path = MIGRATIONS / "versions" / f"{revision}_{name}.py"
    operations = "\n".join(line for line in code.splitlines() if "# ###" not in line).strip()
    title, previous = name.replace("_", " ").capitalize(), FORMAT
    path.write_text(TEMPLATE.format(title=title, revision=revision, previous=previous, operations=operations))
    subprocess.run([sys.executable, "-m", "ruff", "format", path], check=True)
    print(f"Check {path}: it must keep all stored data, on SQLite and on PostgreSQL.")
    print("A new column needs a server default or must allow null, since the last release will not fill it.")


if __name__ == "__main__":
    main(sys.argv[1])

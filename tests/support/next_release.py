"""A stand-in for the release after this one."""

import json
import os
import shutil
import subprocess
import sys

from runyard.kit.sql.formats import FORMAT
from tests.support.processes import RUNYARD
from tests.support.servers import ROOT

NEXT = f"{int(FORMAT) + 1:04}"


class NextRelease:
    """A copy of the code with one more column, and the migration that `scripts/new_migration.py` wrote for it."""

    def __init__(self, folder):
        shutil.copytree(ROOT / "services" / "runyard", folder / "services" / "runyard")
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        self.env = {"PYTHONPATH": str(folder / "services")}
        with (folder / "services/runyard/orchestrator/engine/tables.py").open("a") as tables:
            tables.write('\nruns.append_column(Column("mood", Text))\n')
        command = [sys.executable, folder / "scripts" / "new_migration.py", "moods"]
        subprocess.run(command, env=os.environ | self.env, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        self.migration = folder / f"services/runyard/kit/migrations/versions/{NEXT}_moods.py"
        self.written = self.migration.read_text()

    def migrate(self, folder, **settings):
        (folder / "runyard.yaml").write_text(json.dumps({"data_dir": "data", **settings}))
        env = os.environ | self.env
        return subprocess.Popen([*RUNYARD, "migrate"], cwd=folder, env=env, stderr=subprocess.PIPE, text=True)

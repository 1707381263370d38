import io
import os
import subprocess
import tarfile

import pytest

from tests.support.servers import ROOT

RELEASE = "b5ceef97734b15e57ae2cb4fdb4d978fba3ce8c2"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment under which a process runs release 0.1.0's own code."""
    archive = subprocess.run(["git", "archive", RELEASE, "gen", "services/runyard"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout's history lacks the released commit")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": os.pathsep.join(str(folder / part) for part in ("gen", "services"))}

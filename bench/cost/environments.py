"""Each peer's own environment under .bench/, from its pins in peers/."""

import os
import subprocess
import sys
from pathlib import Path

from bench.cost.rig import WORK

PEERS = Path(__file__).with_name("peers")
UV = Path(sys.executable).with_name("uv")


def _python_312():
    """On Python 3.11 only an old Aegra resolves. uv finds one on the PATH or fetches one, but overlooks pyenv's."""
    versions = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")) / "versions"
    return next(versions.glob("3.12.*/bin/python"), "3.12")


def python_for(peer):
    folder = WORK / peer
    python, stamp = folder / "bin" / "python", folder / "installed"
    pins = "".join(path.read_text() for path in sorted(PEERS.glob("*.txt")))
    if not stamp.exists() or stamp.read_text() != pins:
        print(f"installing {peer}", file=sys.stderr)
        base = _python_312() if peer == "aegra" and sys.version_info < (3, 12) else sys.executable
        subprocess.run([UV, "venv", "--quiet", "--clear", "--python", base, folder], check=True)
        install = ["pip", "install", "--quiet", "--compile-bytecode", "--python", python]
        subprocess.run([UV, *install, "--requirement", PEERS / f"{peer}.txt"], check=True)
        stamp.write_text(pins)
    return python

"""What `make run` shows: three ordinary commands, with no server and no key."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import runyard.cli

EXAMPLES = os.path.relpath(Path(runyard.cli.__file__).parent / "examples")
RUNYARD = Path(sys.executable).with_name("runyard")
COMMANDS = [
    ["ingest", f"{EXAMPLES}/documents", "--collection", "handbook"],
    ["run", "How many days do I have to return a bike?", "--collection", "handbook", "--no-tools", "--stream"],
    ["run", "Use the calculator to work out 1234 * 5678.", "--tool", "calculator", "--stream"],
]
NEXT = f"""
What to try next, after `source {os.path.relpath(RUNYARD.with_name("activate"))}`:
  runyard chat --collection handbook        talk with these documents
  runyard ingest FOLDER --collection mine   add your own PDF, Word, HTML, Markdown, text and CSV files
  runyard runs                              look back at the runs above
  runyard demo                              open the web console, with a run that waits for your approval
  runyard serve                             serve gRPC and HTTP to other programs
Agents are YAML files. Copy {EXAMPLES}/agents.yaml, then: runyard apply -f FILE"""


def main() -> None:
    for arguments in COMMANDS:
        print(f"\n$ runyard {shlex.join(arguments)}", flush=True)
        if failed := subprocess.run([RUNYARD, *arguments], check=False).returncode:
            sys.exit(failed)
    print(NEXT)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)

"""What `make run` shows: three ordinary commands, with no server and no key."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import runyard.cli
from runyard.cli.command import Exit

EXAMPLES = os.path.relpath(Path(runyard.cli.__file__).parent / "examples")
RUNYARD = Path(sys.executable).with_name("runyard")
QUESTION = "How long is the warranty on a frame?"
JOB = "Create a task to tell Ana how many days she has to return her bike."
COMMANDS = [
    ["ingest", f"{EXAMPLES}/documents", "--collection", "handbook"],
    ["run", QUESTION, "--collection", "handbook", "--no-tools"],
    ["run", JOB, "--collection", "handbook", "--tool", "calculator", "--tool", "task_create"],
]
NEXT = f"""
What to try next, after `source {os.path.relpath(RUNYARD.with_name("activate"))}`:
  runyard chat --collection handbook        talk with these documents
  runyard ingest FOLDER --collection mine   add your own PDF, Word, HTML, Markdown, text and CSV files
  runyard runs                              look back at the runs above
  runyard approvals list                    see what still waits for you
  runyard demo                              open the web console, with a run that waits for your approval
  runyard serve                             serve gRPC and HTTP to other programs
Agents are YAML files. Copy {EXAMPLES}/agents.yaml, then: runyard apply -f FILE"""


def main() -> None:
    for arguments in COMMANDS:
        print(f"\n$ runyard {shlex.join(arguments)}", flush=True)
        code = subprocess.run([RUNYARD, *arguments], check=False).returncode
        # With nobody to ask, the job stays waiting for its approval.
        if code not in (Exit.OK, Exit.WAITING):
            sys.exit(code)
    print(NEXT)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)

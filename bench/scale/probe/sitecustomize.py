"""Put on a process's PYTHONPATH, this makes SIGUSR1 write the number of its asyncio tasks to $TASK_COUNTS/PID."""

import asyncio
import os
import signal
from pathlib import Path


def write_count(*_):
    Path(os.environ["TASK_COUNTS"], str(os.getpid())).write_text(str(len(asyncio.all_tasks())))


signal.signal(signal.SIGUSR1, write_count)

"""Serves one local model, in a process of its own, since llama.cpp aborts on some files and may run out of memory.

It prints one line of JSON: null once it serves, or else why it cannot. The end of its input ends it.
"""

import json
import os
import re
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path

from runyard.router.providers.local.files import gguf_for

# A small model is bound by memory, so more threads than this gain little.
MAX_THREADS = 8
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# Keeps the prompts of runs that take turns, so that a run's next step reads only what is new.
PROMPT_CACHE_MIB = 256
MAX_SOCKET_PATH_BYTES = 103
LOG_ERRORS = 1
NO_OPENMP = "llama.cpp needs the system's OpenMP library. Install the package libgomp1, or libgomp"


def default_threads() -> int:
    """llama.cpp's own default counts the host's cores, whatever a container may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Half of them are usually second threads of a core, or slow cores.
    threads = max(cores // 2, min(cores, 2))
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA.read_text().split())
        threads = min(threads, quota // period)
    return max(1, min(threads, MAX_THREADS))


def _serve(model: str, socket: Path, window: int, threads: int) -> object:
    try:
        import xllamacpp  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError(NO_OPENMP if "libgomp" in str(error) else error) from None
    params = xllamacpp.CommonParams()
    params.model.path, params.hostnames, params.n_ctx = str(gguf_for(model)), [str(socket)], window
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    params.cache_ram_mib, params.verbosity, params.offline = PROMPT_CACHE_MIB, LOG_ERRORS, True
    params.ui = params.endpoint_slots = params.warmup = params.fit_params = params.prefill_assistant = False
    # llama.cpp says why it failed only in its log. Once it serves, that log is dropped, as it may quote prompts.
    with socket.with_name("log").open("w+", errors="replace") as log:
        os.dup2(log.fileno(), 2)
        try:
            return xllamacpp.Server(params)
        except RuntimeError:
            raise ValueError(f"llama.cpp cannot run it: {_first_error(Path(log.name))}") from None
        finally:
            os.dup2(1, 2)


def _first_error(log: Path) -> str:
    first = log.read_text(errors="replace").strip().partition("\n")[0]
    return re.sub(r"^([\d.]+ E )?(\w+: )?", "", first) or "it gave no reason"


def _end_with_parent(socket: Path) -> None:
    sys.stdin.buffer.read()
    shutil.rmtree(socket.parent, ignore_errors=True)
    os._exit(0)


def main(socket: Path, model: str, window: int, threads: int) -> None:
    # Whatever a library prints must not pass for the reply.
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    watcher = threading.Thread(target=_end_with_parent, args=[socket])
    watcher.start()
    problem = None
    try:
        if len(bytes(socket)) > MAX_SOCKET_PATH_BYTES:
            raise ValueError("TMPDIR is too long a path to hold a socket")
        _server = _serve(model, socket, window, threads or default_threads())
    except Exception as error:
        problem = " ".join(str(error).split())[:1000] or type(error).__name__
    print(json.dumps(problem), file=reply, flush=True)
    watcher.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))

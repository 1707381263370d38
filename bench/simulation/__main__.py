"""`make simulate`: the real services on a virtual clock, through seeded faults. Exits 1 if any promise is broken."""

import argparse
import hashlib
import multiprocessing
import os
import sys
import time
from collections import Counter, defaultdict

if __name__ == "__main__" and os.environ.get("PYTHONHASHSEED") != "0":
    # The order of a set of strings must be the same in every process.
    os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})

import bench.simulation.kernel  # noqa: F401
import runyard.mesh  # noqa: F401
from bench.chaos.sabotage.safeguards import SABOTAGES
from bench.simulation.schedule import Simulation

# It stops once so many schedules have broken a promise.
MAX_BROKEN = 3


def outcome(seed):
    began = time.process_time()
    kernel = simulation.play(seed)
    digest = hashlib.sha256("\n".join(kernel.trace).encode()).digest()
    return seed, digest, kernel.counts, kernel.broken[:1], kernel.now, time.process_time() - began


def report(outcomes):
    digests, counts, schedules, broken, seconds, cpu = {}, Counter(), Counter(), defaultdict(list), 0, 0
    for seed, digests[seed], counted, promises, virtual_seconds, cpu_seconds in outcomes:
        counts.update(counted)
        schedules.update(counted.keys())
        seconds, cpu = seconds + virtual_seconds, cpu + cpu_seconds
        for promise in promises:
            broken[promise].append(seed)
        if sum(map(len, broken.values())) == MAX_BROKEN:
            break
    print(f"{'':62}{'times':>8}{'schedules':>11}")
    for name in sorted(counts):
        print(f"{name:62}{counts[name]:8}{schedules[name]:11}")
    print(f"{len(digests)} schedules, {seconds:.0f} virtual seconds, {cpu / len(digests) * 1000:.1f} ms of CPU each")
    print(f"digest of all traces: {hashlib.sha256(b''.join(map(digests.get, sorted(digests)))).hexdigest()[:16]}")
    for promise, seeds in broken.items():
        print(f"BROKEN: {promise}. Seeds: {' '.join(map(str, seeds))}")
    print(f"schedules that broke a promise: {sum(map(len, broken.values()))}")
    return not broken


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=2000, help="how many schedules")
parser.add_argument("--first", type=int, default=1, help="the first one's seed")
parser.add_argument("--seed", type=int, help="play this schedule alone, and print its trace")
parser.add_argument("--processes", type=int, default=1)
parser.add_argument("--sabotage", choices=SABOTAGES, help="break a safeguard, to see this check fail")
options = parser.parse_args()
if options.sabotage:
    SABOTAGES[options.sabotage]()
simulation = Simulation()
if options.seed is not None:
    print("\n".join(simulation.play(options.seed).trace))
seeds = range(options.first, options.first + options.count) if options.seed is None else [options.seed]
if options.processes == 1:
    sys.exit(not report(map(outcome, seeds)))
with multiprocessing.get_context("fork").Pool(options.processes) as pool:
    sys.exit(not report(pool.imap(outcome, seeds, chunksize=10)))

"""What a run costs on Runyard and on its peers, side by side: `python -m bench.cost`."""

import argparse
import asyncio
import json
import signal
import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

from bench.cost import report
from bench.cost.contenders import CONTENDERS
from bench.cost.load import CONCURRENCY, PACE_SECONDS, WORKLOADS, prompt
from bench.cost.rig import WORK, Rig, rss_mib, spawned

IDLE_SECONDS = 0.5


def some_of(known):
    def parse(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"no {', '.join(unknown)}; choose from {','.join(known)}")
        return [name for name in known if name in text.split(",")]

    return {"type": parse, "default": list(known), "help": f"any of {','.join(known)}"}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m bench.cost", description=__doc__)
    parser.add_argument("--only", **some_of(CONTENDERS))
    parser.add_argument("--workloads", **some_of(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--runs", type=int, default=CONCURRENCY, help="the fewest runs of each workload in a round")
    parser.add_argument("--seconds", type=float, default=2, help="how long each workload goes on starting runs")
    parser.add_argument("--warm-up", type=int, default=11, help="tools runs before anything is counted")
    parser.add_argument("--first-tokens", type=int, default=10, help="single runs whose first token is timed")
    parser.add_argument("--profile", type=Path, help="a file for py-spy's folded stacks of Runyard under load")
    parser.add_argument("--out", type=Path, default=WORK / "results", help="the folder for the table and the plot")
    return parser.parse_args()


@asynccontextmanager
async def profiled(pid, path):
    """Samples whichever thread holds the GIL, so that waiting threads do not fill the profile."""
    part = path.with_suffix(".part")
    command = ["record", "--pid", str(pid), "--format", "raw", "--output", part, "--rate", "250", "--gil"]
    with spawned(Path(sys.executable).with_name("py-spy"), *command, "--nonblocking", stdout=subprocess.PIPE) as spy:
        await asyncio.to_thread(spy.stdout.readline)
        yield
        spy.send_signal(signal.SIGINT)
        await asyncio.to_thread(spy.communicate)
    with path.open("a") as stacks:
        stacks.write(part.read_text())
    part.unlink()


async def measure(contender, options, profile):
    """One round's figures for a contender that has just started."""
    await asyncio.sleep(IDLE_SECONDS)
    figures = {"start": contender.start_seconds, "idle rss": rss_mib(contender.pids)}
    await contender.drive(text=WORKLOADS["tools-burst"], runs=options.warm_up)
    if options.first_tokens:
        short_chat = prompt(pace=PACE_SECONDS, chunks=5)
        waits = await contender.drive(text=short_chat, runs=options.first_tokens, concurrency=1)
        figures["first token"] = statistics.median(waits) * 1000
    async with profiled(contender.server.process.pid, profile) if profile else nullcontext():
        for workload in options.workloads:
            own, stores = await contender.cost(WORKLOADS[workload], runs=options.runs, seconds=options.seconds)
            figures |= {workload: own + stores, f"{workload} stores": stores if contender.stores else None}
    return figures | {"loaded rss": rss_mib(contender.pids)}


async def main(options):
    results = {name: defaultdict(list) for name in options.only}
    if options.profile:
        options.profile.write_text("")
    with Rig() as rig:
        for number in range(options.rounds):
            # Every other round runs backwards, so that a drift in the machine favours nobody.
            for name in options.only[:: -1 if number % 2 else 1]:
                async with CONTENDERS[name][1](rig) as contender:
                    figures = await measure(contender, options, name.startswith("runyard") and options.profile)
                for figure, value in figures.items():
                    if value is not None:
                        results[name][figure].append(value)
                costs = ", ".join(f"{workload} {figures[workload]:.1f} ms" for workload in options.workloads)
                print(f"round {number + 1}, {name}: {costs}", file=sys.stderr)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "cost.json").write_text(json.dumps(results, indent=1))
    text = report.markdown(results, options.workloads)
    (options.out / "cost.md").write_text(text)
    print(text)
    report.plot(results, options.workloads, options.out / "cost.svg")


if __name__ == "__main__":
    asyncio.run(main(parse_options()))

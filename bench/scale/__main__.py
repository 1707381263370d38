"""How Runyard behaves as things grow: `python -m bench.scale [NAME...]`."""

import argparse
import asyncio

from bench.cost.rig import Rig
from bench.scale.common import Lab
from bench.scale.crowds import concurrent, held
from bench.scale.finding import finding
from bench.scale.footprint import footprint
from bench.scale.growth import steps, stored, turns
from bench.scale.large_results import large_results
from bench.scale.neighbours import after_an_image, neighbours
from bench.scale.outage import outage
from bench.scale.pressure import beside_hungry, beside_slow, beside_spread, queued, tenfold, twice, twice_on_two
from bench.scale.soak import soak
from bench.scale.waiting import sleeping, waiting

USUAL = (
    concurrent,
    held,
    stored,
    finding,
    steps,
    turns,
    large_results,
    neighbours,
    after_an_image,
    twice,
    tenfold,
    twice_on_two,
    beside_slow,
    beside_hungry,
    beside_spread,
    queued,
    outage,
    waiting,
    sleeping,
    footprint,
)
EXPERIMENTS = {experiment.__name__: experiment for experiment in (*USUAL, soak)}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(EXPERIMENTS)}; by default, all but soak")
    parser.add_argument("--cluster", action="store_true", help="separate processes on PostgreSQL and Redis")
    parser.add_argument("--size", type=float, default=1, help="multiplies every count and duration but --minutes")
    parser.add_argument("--minutes", type=float, default=20, help="the length of the soak")
    options = parser.parse_args()
    if unknown := set(options.names) - set(EXPERIMENTS):
        parser.error(f"no {', '.join(unknown)}; choose from {', '.join(EXPERIMENTS)}")
    return options


async def main(options):
    with Rig() as rig:
        lab = Lab(rig, options)
        for experiment in [EXPERIMENTS[name] for name in options.names] or USUAL:
            print(f"\n**{experiment.__name__}**: {experiment.__doc__}\n", flush=True)
            await experiment(lab)
    print(f"\nTargets missed: {lab.missed}")


if __name__ == "__main__":
    asyncio.run(main(parse_options()))

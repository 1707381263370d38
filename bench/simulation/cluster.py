"""Replicas of the real services, and the faults that strike them."""

import asyncio
import contextvars
import re
from contextlib import AsyncExitStack
from functools import cache

from opentelemetry.metrics import NoOpMeter

from bench.simulation.kernel import Process
from bench.simulation.network import peers_of
from bench.simulation.stores import RemoteBus, RemoteDatabase
from runyard.ext import Extension
from runyard.kit.bus.local import LocalBus
from runyard.kit.errors import Outage
from runyard.kit.ids import new_id
from runyard.kit.mesh_tokens import MeshTokens
from runyard.kit.node import Lifecycle, Node
from runyard.kit.sealing import Keyring
from runyard.kit.settings import Settings
from runyard.kit.telemetry import Tracer
from runyard.memory import service as memory
from runyard.orchestrator import service as orchestrator
from runyard.router import service as router
from runyard.tool import service as tool

SERVICES = {"router": router, "memory": memory, "tool": tool, "orchestrator": orchestrator}
LONE = "embedded"
# Background jobs that no checked promise rests on, by a part of their module's name. They would only cost time.
IDLE_JOBS = re.compile(r"\.(admin|cases|triggers|finding|metrics|sign_ins|credentials|usage|index|holds)\b")
LIMITS = 3 * [{}] + [{"active_runs": 1, "queued_runs": 1}, {"approval_seconds": 0.3}]
# The share of messages and statements that are delayed, and likewise of those that fail.
NOISE = [0, 0, 0, 0, 0.01, 0.01, 0.04]
STRIKES_IN_A_SCHEDULE = [1, 1, 1, 2, 2, 4]
OUTAGES = ["database", "bus", "provider"]
STRIKES = 3 * ["crash", "freeze"] + 2 * ["stop"] + OUTAGES
# In leases, each with its weight: from a blink to longer than anything waits.
DURATIONS = {(0, 0.1): 24, (0.1, 1): 16, (0.8, 1.5): 16, (1.5, 2.5): 6, (2.5, 8): 1}
# After this long messages are no longer delayed or lost, so that every run can finish.
NOISY_SECONDS = 20


async def _no_built_in_tools(*_):
    return Extension("none")


# No run calls them, and making their schemas would take a quarter of a schedule's time.
tool._builtins = _no_built_in_tools


@cache
def _settings(**limits):
    return Settings(models={"default": ["scripted/model"]}, limits={"tool_seconds": 5, **limits})


def _matters(job):
    return not IDLE_JOBS.search(getattr(job, "func", job).__module__)


class _Lifecycle(Lifecycle):
    def every(self, seconds, job, *args, **options):
        return super().every(seconds, job, *args, **options) if _matters(job) else None


class Replica(Process):
    """Starts and stops in the order of `mesh/process.py`."""

    def __init__(self, cluster, role):
        """It runs the service of that name, or alone all of them."""
        cluster.starts += 1
        super().__init__(cluster.kernel, f"{role}-{cluster.starts}")
        self.cluster, self.role, self.services = cluster, role, list(SERVICES) if role == LONE else [role]
        self.bus, self.servicers, self.handlers = LocalBus() if role == LONE else RemoteBus(self), {}, set()
        self.serving, self.noticed_frozen, self._stop = False, False, asyncio.Event()
        self.clock_error = cluster.kernel.dice.uniform(-1, 1) * cluster.clock_error
        self.call_later(0, lambda: self.create_task(self._live()), context=contextvars.Context())

    async def _live(self):
        cluster, lifecycle, database = self.cluster, _Lifecycle(), RemoteDatabase(self, shared=self.role != LONE)
        node = Node(
            settings=cluster.settings,
            database=database,
            bus=self.bus,
            peers=peers_of(cluster, self),
            tokens=MeshTokens("secret", ()),
            keyring=Keyring(database, [bytes(32)]),
            tracer=Tracer(None),
            meter=NoOpMeter(""),
            extensions=[cluster.extension],
            lifecycle=lifecycle,
            instance=new_id("node"),
            one_off=False,
        )
        try:
            async with AsyncExitStack() as stack:
                stack.push_async_callback(lifecycle.close)
                for service in self.services:
                    servicers = await stack.enter_async_context(SERVICES[service].serve(node))
                    self.servicers |= {descriptor.full_name: servicer for descriptor, servicer in servicers.items()}
                self.serving = True
                for hook in filter(_matters, lifecycle.on_ready):
                    await hook()
                lifecycle.ready.set()
                await self._stop.wait()
                lifecycle.draining.set()
                await asyncio.gather(*(hook() for hook in lifecycle.on_drain))
                self.serving = False
                if self.handlers:
                    await asyncio.wait(self.handlers, timeout=cluster.settings.drain_seconds)
        except Outage:
            self.kernel.count("path: start failed")
        except Exception as error:
            self.kernel.unhandled("as it starts or stops", error)
        self.crash()

    def crash(self):
        if self.alive:
            self.alive = self.serving = False
            self._cut_calls(lambda call: self in (call.client, call.server))
            self.kernel.world.call_later(self.cluster.duration(), self.cluster.replace, self)

    def stop(self):
        self.call_later(0, self._stop.set)

    def freeze(self):
        if not self.frozen:
            self.frozen, seconds = True, self.cluster.duration()
            self.kernel.count(f"fault: freeze for {'more' if seconds > self.cluster.lease else 'less'} than a lease")
            self.kernel.world.call_later(seconds, self._thaw)
            # As gRPC's keepalive would.
            if (noticed_after := self.kernel.dice.uniform(3, 5)) < seconds:
                self.kernel.world.call_later(noticed_after, self._notice_frozen)

    def _notice_frozen(self):
        self.noticed_frozen = True
        self._cut_calls(lambda call: call.server is self)

    def _thaw(self):
        self.frozen = self.noticed_frozen = False
        self.call_later(0, self.kernel.note, "wakes")

    def _cut_calls(self, chosen):
        for call in list(filter(chosen, self.cluster.calls)):
            call.cut()


class Cluster:
    """Each schedule draws its own mix of faults, so that some have few kinds and others have all."""

    def __init__(self, kernel, storage, extension, logged, moments):
        """Strikes come at some of the first so many `moments`. With none, there is no fault at all."""
        self.kernel, self.storage, self.extension, self.logged = kernel, storage, extension, logged
        dice = kernel.dice
        self.settings = _settings(**dice.choice(LIMITS))
        self.lease, self.clock_error = self.settings.lease_seconds, dice.choice([0, 0, 0.5])
        self._slowness, self._loss = (dice.choice(NOISE) if moments else 0 for _ in range(2))
        self._strikes = dice.sample(range(moments), dice.choice(STRIKES_IN_A_SCHEDULE)) if moments else ()
        self.outages, self.shared_values = {what: [] for what in OUTAGES}, LocalBus()
        self.calls, self.starts, self.troubled_until, self._moment = {}, 0, 0, 0
        roles = [*SERVICES, "orchestrator", *dice.choice(5 * [[]] + 4 * [["tool"]] + [["orchestrator"]])]
        self.replicas = [Replica(self, role) for role in ([LONE] if kernel.chance(0.15) else roles)]

    def replace(self, dead):
        self.replicas[self.replicas.index(dead)] = Replica(self, dead.role)

    def any_orchestrator(self):
        return self.kernel.dice.choice([each for each in self.replicas if "orchestrator" in each.services])

    def route(self, service):
        reachable = [
            each for each in self.replicas if service in each.services and each.serving and not each.noticed_frozen
        ]
        return self.kernel.dice.choice(reachable) if reachable else None

    def duration(self, scale=1):
        """Of a fault that begins now."""
        [leases] = self.kernel.dice.choices(list(DURATIONS), DURATIONS.values())
        seconds = self.kernel.dice.uniform(*leases) * self.lease * scale
        self.troubled_until = max(self.troubled_until, self.kernel.now + seconds)
        return seconds

    def latency(self, what, who):
        dice = self.kernel.dice
        if dice.random() < self._slowness and self.kernel.now < NOISY_SECONDS:
            seconds = self.duration(dice.choice([0.02, 0.1, 1]))
            self.kernel.count("fault: delay", f"of a {what}, by {seconds:.3f} s", who)
            return seconds
        return 0.0002 + 0.004 * dice.random() ** 3

    def mishap(self, what, who, least=0):
        if happens := self.kernel.dice.random() < max(self._loss, least) and self.kernel.now < NOISY_SECONDS:
            self.kernel.count(f"fault: {what}", who=who)
            self.troubled_until = max(self.troubled_until, self.kernel.now)
        return happens

    def is_down(self, what):
        return bool(outages := self.outages[what]) and self.kernel.now < outages[-1][1]

    def moment(self, *involved):
        """Something has just happened between these processes. Faults aim at such moments, and seldom at idle time."""
        self._moment += 1
        if self._moment in self._strikes:
            dice = self.kernel.dice
            victims = [each for each in involved if each is not self.kernel.world]
            victim = dice.choice(victims if dice.random() < 0.8 else self.replicas)
            self.kernel.world.call_later(dice.choice([0, 0.005, 0.2]) * dice.random(), self._strike, victim)

    def _strike(self, victim):
        kind = self.kernel.dice.choice(STRIKES)
        if kind in OUTAGES and not self.is_down(kind):
            seconds = self.duration()
            self.outages[kind].append((self.kernel.now, self.kernel.now + seconds))
            self.kernel.count(f"fault: outage of the {kind}", f"for {seconds:.3f} s")
        elif kind not in OUTAGES and victim.alive:
            self.kernel.count(f"fault: {kind} of {victim.role}", who=victim)
            getattr(victim, kind)()

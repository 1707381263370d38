"""Processes on a virtual clock. Each is an event loop of its own, so one can be frozen or killed between any two turns.

Import this before Runyard: it replaces the clocks, and some modules keep hold of one as they load.
"""

import asyncio
import contextvars
import gc
import heapq
import itertools
import random
import secrets
import sys
import time
import traceback
import warnings
from collections import Counter, deque
from concurrent import futures
from contextlib import suppress
from datetime import datetime

from google.protobuf.internal.well_known_types import Timestamp

EPOCH = 1_800_000_000.0
# What one turn of a loop takes, so that no two readings of the clock stay equal for long.
TURN_SECONDS = 5e-6


class Kernel:
    """One schedule's clock, dice, trace and counts."""

    current = None

    def __init__(self, seed):
        self.dice, self.now = random.Random(seed), 0.0
        self.trace, self.counts, self.broken = [], Counter(), []
        self.serials, self.timers, self.tasks = itertools.count(1), [], []
        # The callers, the stores and the network. It is never frozen or killed.
        self.running = self.world = Process(self, "world")
        self._seed = seed

    def chance(self, share):
        return self.dice.random() < share

    def note(self, text, who=None):
        self.trace.append(f"{self.now:10.6f}  {(who or self.running).name:16}{text}")

    def count(self, what, detail="", who=None):
        self.counts[what] += 1
        self.note(f"* {what} {detail}", who)

    def check(self, holds, promise, detail=""):
        if not holds:
            self.broken.append(promise)
            self.note(f"BROKEN: {promise}: {detail}")

    def unhandled(self, where, error):
        self.check(False, "no error goes unhandled", f"{where}\n{''.join(traceback.format_exception(error))}")

    def run(self, main):
        """Until `main` ends or a promise breaks."""
        Kernel.current, hooks = self, sys.get_asyncgen_hooks()
        random.seed(f"the product's dice for {self._seed}")
        # The collector would run finalisers at moments that depend on earlier schedules.
        gc.disable()
        sys.set_asyncgen_hooks(finalizer=lambda generator: self.running.create_task(generator.aclose()))
        task = self.world.create_task(main)
        try:
            self.world.take_turns()
            while not (task.done() or self.broken):
                when, _, process, handle = heapq.heappop(self.timers)
                if process.alive and handle.callback:
                    self.now = max(self.now, when)
                    process.ready.append(handle)
                    process.take_turns()
            return task.result() if task.done() else None
        finally:
            self._clear_away()
            sys.set_asyncgen_hooks(*hooks)
            Kernel.current = None

    def _clear_away(self):
        """Only now do the dead processes' `finally` blocks run, on a loop that does nothing, and nobody hears them."""
        self.running = Process(self, "nobody")
        asyncio._set_running_loop(self.running)
        heard, self.trace, self.counts, self.broken = (self.trace, self.counts, self.broken), [], Counter(), []
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
        for task, context in list(self.tasks):
            if not task.done():
                with suppress(BaseException):
                    context.run(task.get_coro().close)
        task = context = None
        self.tasks, self.timers = [], []
        gc.collect(0 if self._seed % 100 else 2)
        self.tasks, self.timers = [], []
        asyncio._set_running_loop(None)
        sys.unraisablehook, (self.trace, self.counts, self.broken) = hook, heard


class _Handle:
    __slots__ = ("args", "callback", "context")

    def __init__(self, callback, args, context):
        self.callback, self.args = callback, args
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.callback = None


class _Task(asyncio.Task):
    def __hash__(self):
        return hash(self.get_name())


class Process(asyncio.AbstractEventLoop):
    """Processes share no future. One reaches another only through that one's `call_at`."""

    def __init__(self, kernel, name):
        self.kernel, self.name, self.ready = kernel, name, deque()
        self.alive, self.frozen, self.clock_error = True, False, 0.0

    def take_turns(self):
        kernel, ready = self.kernel, self.ready
        kernel.running = self
        asyncio._set_running_loop(self)
        while ready and self.alive and not self.frozen:
            if callback := (handle := ready.popleft()).callback:
                kernel.now += TURN_SECONDS
                try:
                    handle.context.run(callback, *handle.args)
                except Exception as error:
                    kernel.unhandled("in a callback", error)

    def time(self):
        return self.kernel.now

    def call_soon(self, callback, *args, context=None):
        self.ready.append(handle := _Handle(callback, args, context))
        return handle

    def call_at(self, when, callback, *args, context=None):
        handle = _Handle(callback, args, context)
        heapq.heappush(self.kernel.timers, (when, next(self.kernel.serials), self, handle))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.kernel.now + delay, callback, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        context = contextvars.copy_context() if context is None else context
        task = _Task(coro, loop=self, name=str(next(self.kernel.serials)), context=context)
        self.kernel.tasks.append((task, context))
        return task

    call_soon_threadsafe = call_soon

    def run_in_executor(self, executor, function, *args):
        return asyncio.wrap_future(_at_once(executor, function, *args), loop=self)

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        self.kernel.unhandled(context["message"], context.get("exception"))

    def get_debug(self):
        return False


def _at_once(executor, function, *args):
    done = futures.Future()
    try:
        done.set_result(function(*args))
    except Exception as error:
        done.set_exception(error)
    return done


def _virtual(real, reading):
    return lambda: reading(kernel) if (kernel := Kernel.current) else real()


time.monotonic = _virtual(time.monotonic, lambda kernel: kernel.now)
time.thread_time = _virtual(time.thread_time, lambda kernel: 0.0)
time.time = _virtual(time.time, lambda kernel: EPOCH + kernel.now + kernel.running.clock_error)
time.time_ns = _virtual(time.time_ns, lambda kernel: int(time.time() * 1e6) * 1000)
Timestamp.GetCurrentTime = lambda self: self.FromNanoseconds(time.time_ns())
futures.ThreadPoolExecutor.submit = _at_once
warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # Its process died first.
secrets.token_bytes = random.randbytes


class _VirtualDatetime(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.fromtimestamp(time.time(), tz)


def _hash_by_first_use(self):
    return self.__dict__.get("_serial") or self.__dict__.setdefault("_serial", next(Kernel.current.serials))


def make_repeatable(packages):
    """Gives these loaded packages the virtual date, and their objects hashes that owe nothing to addresses."""
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.startswith(packages) else ():
            if value is datetime:
                setattr(module, key, _VirtualDatetime)
            is_own_class = type(value) is type and value.__module__ == name
            if is_own_class and value.__dictoffset__ and value.__hash__ is object.__hash__:
                value.__hash__ = _hash_by_first_use

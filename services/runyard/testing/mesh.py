"""All of Runyard inside a test's own process."""

import asyncio
import functools
import json
import tempfile
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from runyard.client import Client, RunArguments
from runyard.ext import Extension
from runyard.kit.ids import new_id
from runyard.kit.settings import Settings, load_settings
from runyard.mesh import SERVICES
from runyard.mesh.process import Process, run_process
from runyard.router.endpoints import VENDORS
from runyard.testing.crashes import Crash, crashes
from runyard.testing.model import Body, Script, ScriptedModel, Turn
from runyard.v1 import admin_pb2, orchestrator_pb2, run_pb2
from runyard.v1.access_pb2 import ROLE_REVIEWER

T = TypeVar("T")
# What a test takes from a configuration, beside its extensions. The rest names stores and accounts to keep clear of.
FROM_CONFIG = {"tools", "limits", "quotas"}


@asynccontextmanager
async def serving(
    *services: str, extensions: Sequence[Extension | str] = (), one_off: bool = False, **values: Any
) -> AsyncIterator[tuple[Process, Settings]]:
    """On free ports: all services, unless some are named. `values` are settings, as in runyard.yaml."""
    ports = {name: {"listen": "127.0.0.1:0", **values.get(name, {})} for name in ("grpc", "http")}
    listed = [each for each in extensions if isinstance(each, str)]
    settings = Settings.model_validate({"drain_seconds": 1, "extensions": listed, **values, **ports})
    given = [each for each in extensions if not isinstance(each, str)]
    async with run_process(settings, services or SERVICES, extensions=given, one_off=one_off) as process:
        yield process, settings


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """gRPC's asyncio layer keeps one poller for the process, so all meshes share one loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="runyard", daemon=True).start()
    return loop


def _in_background(work: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(work, _loop()).result()


class Mesh:
    """Every service, over real gRPC, with an empty database and a scripted model in place of every provider.

    As its `with` block ends, it fails the test if the model's script and the requests did not match.
    """

    client: Client
    http_url: str

    def __init__(
        self, config: str | Path | None = None, *, extensions: Sequence[Extension | str] = (), **settings: Any
    ) -> None:
        self._config, self._extensions, self._settings = config, extensions, settings
        self.model = ScriptedModel()
        self._stack = AsyncExitStack()

    def __enter__(self) -> Self:
        _in_background(self._start())
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        _in_background(self._stack.aclose())
        if failure is None:
            self.model.check()

    async def _start(self) -> None:
        config = load_settings(Path(self._config)) if self._config else Settings()
        async with AsyncExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="runyard-"))
            values = (await stack.enter_async_context(self.model)).settings
            values["providers"] |= dict.fromkeys([*VENDORS, *config.providers], values["providers"]["mock"])
            values["models"] |= dict.fromkeys(config.models, values["models"]["default"])
            values |= {name: getattr(config, name) for name in FROM_CONFIG & config.model_fields_set}
            values |= {"data_dir": folder, **self._settings}
            extensions = [*config.extensions, *self._extensions]
            process, _ = await stack.enter_async_context(serving(extensions=extensions, **values))
            self._address, self.http_url = process.grpc_address, f"http://{process.http_address}"
            self.client = stack.enter_context(Client(self._address, process.root_key))
            self._stack = stack.pop_all()

    @functools.cached_property
    def _reviewer(self) -> Client:
        request = admin_pb2.CreateApiKeyRequest(user="reviewer", role=ROLE_REVIEWER)
        return self._stack.enter_context(Client(self._address, self.client.admin.CreateApiKey(request).secret))

    def run(self, input: str, *, user: str = "", **arguments: Unpack[RunArguments]) -> run_pb2.Run:
        """Runs to the end, approving each call. It returns early if the run waits for anything else."""
        run = (self.client.acting_for(user) if user else self.client).run(input, **arguments)
        while cards := [wait for wait in run.waits if wait.approval.kind == run_pb2.APPROVAL_KIND_BEFORE_CALL]:
            self._reviewer.approve(cards[0].id)
            run = self.client.wait(run.id)
        return run

    def events(self, run: run_pb2.Run) -> Sequence[run_pb2.RunEvent]:
        return self.client.orchestrator.ExportRun(
            orchestrator_pb2.ExportRunRequest(id=run.id, without_model_requests=True)
        ).events

    def crash_at_each_step(
        self, input: str, *, user: str = "", **arguments: Unpack[RunArguments]
    ) -> Iterator[run_pb2.Run]:
        """Gives a run with no crash, and then one for a crash just before and just after each entry of its log.

        Each has a conversation of its own, and a script that is a list starts again for each.
        """
        script = self.model.script

        def run(crash: Crash | None) -> run_pb2.Run:
            conversation = arguments["conversation_id"] = new_id("conv")
            turns = [] if callable(script) else list(script)
            self.model.script = script if callable(script) else _repeating_itself(turns)
            with crashes({conversation: crash} if crash else {}):
                finished = self.run(input, user=user, **arguments)
            self.model.script = script if callable(script) else turns
            self.model.check()
            return finished

        yield (clean := run(None))
        for sequence in range(1, len(self.events(clean)) + 1):
            for stored in (False, True):
                yield run(Crash(sequence, stored))


def _repeating_itself(turns: list[Turn | str]) -> Script:
    """A request that a crash cut short comes again, and gets the same answer."""
    answers: dict[str, Turn | str] = {}

    def answer(body: Body) -> Turn | str:
        if (request := json.dumps(body)) not in answers:
            answers[request] = turns.pop(0)
        return answers[request]

    return answer

"""Gives new settings to every service in a process, or to none."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from pydantic import BaseModel

from runyard.kit.errors import StartupError
from runyard.kit.node import Lifecycle
from runyard.kit.settings import Settings
from runyard.kit.settings.router import RouterSettings

RELOADABLE = {"tools", "credentials", *RouterSettings.model_fields}


class Reloader:
    def __init__(self, settings: Settings, lifecycle: Lifecycle) -> None:
        self._started_with, self._lifecycle = settings, lifecycle
        # What services were started with, which names the port that the system chose.
        self.as_bound = settings
        self._one_at_a_time = asyncio.Lock()
        self.announce: Callable[[], None] = lambda: None

    async def reload(self, wanted: Settings) -> list[str]:
        """Gives the names of the changed settings that need a restart. After a StartupError nothing has changed."""
        changing = {name: value for name, value in wanted if name in RELOADABLE}
        settings = self.as_bound.model_copy(update=changing)
        async with self._one_at_a_time:
            with ExitStack() as undo:
                changes = []
                for prepare in self._lifecycle.on_reload:
                    changes.append(await prepare(settings))
                    undo.callback(changes[-1].discard)
                if self._lifecycle.draining.is_set():
                    raise StartupError("the process is stopping")
                undo.pop_all()
            # With no await among these, no call sees one service changed and another not.
            for change in changes:
                change.switch()
        self.announce()
        return list(_differences(self._started_with.model_copy(update=changing), wanted))


def _differences(old: BaseModel, new: BaseModel) -> Iterator[str]:
    for name, value in old:
        other = getattr(new, name)
        if isinstance(value, BaseModel) and type(value) is type(other):
            yield from (f"{name}.{inner}" for inner in _differences(value, other))
        elif value != other:
            yield name

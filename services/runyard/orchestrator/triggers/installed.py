"""Checks and stores the triggers that extensions add, as a process starts."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from runyard.ext.extension import Extension, ExtensionError, collect
from runyard.kit.errors import FailedPrecondition, StartupError
from runyard.kit.identity import ROOT
from runyard.kit.rpc.handlers import violations_of
from runyard.kit.sealing import Keyring
from runyard.orchestrator.agents.catalog import Catalog
from runyard.orchestrator.agents.editing import take_turn
from runyard.orchestrator.agents.installed import installed_team, stop_at
from runyard.orchestrator.triggers.definitions import delete_trigger, set_trigger, trigger_problems
from runyard.orchestrator.triggers.tables import triggers


def check_triggers(catalog: Catalog, extensions: Sequence[Extension]) -> None:
    try:
        collect("trigger", extensions, lambda extension: extension.triggers)
    except ExtensionError as error:
        raise StartupError(str(error)) from error
    for extension in extensions:
        for trigger in extension.triggers:
            stop_at(extension, trigger, violations_of(trigger).items())
            stop_at(extension, trigger, trigger_problems(trigger, installed_team(catalog, trigger.agent)))
            if trigger.HasField("webhook") and not trigger.webhook.secret:
                stop_at(extension, trigger, [("webhook.secret", "an extension's webhook must bring its own")])


def store_triggers(keyring: Keyring, catalog: Catalog, extensions: Sequence[Extension], connection: Connection) -> None:
    take_turn(connection, ROOT.tenant)
    wanted = [trigger.name for extension in extensions for trigger in extension.triggers]
    stale = select(triggers.c.name).where(triggers.c.from_extension, triggers.c.name.not_in(wanted))
    for name in connection.scalars(stale).all():
        delete_trigger(connection, ROOT, name, from_extension=True)
    for extension in extensions:
        for trigger in extension.triggers:
            team = installed_team(catalog, trigger.agent)
            try:
                set_trigger(connection, keyring, ROOT, trigger, team, from_extension=True)
            except FailedPrecondition as error:
                stop_at(extension, trigger, [("name", error.message)])

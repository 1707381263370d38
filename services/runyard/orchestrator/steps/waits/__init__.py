"""The kinds of wait. Each is one file in this folder, which gives its `KIND`."""

import importlib
import pkgutil

from runyard.orchestrator.steps.waits.kind import Kind

_MODULES = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
KINDS: dict[int, Kind] = {module.KIND.kind: module.KIND for module in _MODULES if hasattr(module, "KIND")}
# For agents that list them by name.
WAITING_TOOLS = {kind.tool.name: kind.tool for kind in KINDS.values() if kind.tool}

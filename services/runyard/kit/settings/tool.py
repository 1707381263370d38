"""Settings for tools."""

from runyard.kit.settings.base import Section


class ToolSettings(Section):
    pass

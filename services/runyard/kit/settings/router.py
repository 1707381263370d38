"""Settings for models and providers."""

from runyard.kit.settings.base import Section


class RouterSettings(Section):
    pass

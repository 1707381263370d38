"""Every prompt states the date, and a real model's answer may turn on any word of its prompt."""

from unittest import mock


def fixed_day():
    return mock.patch("runyard.orchestrator.steps.prompts._date", lambda _: "Today is Thursday, 2026-12-31 (UTC).")

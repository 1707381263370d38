"""A database outage is never the run's own time."""

from types import SimpleNamespace

from runyard.orchestrator.engine import stalls


def test_an_entry_carries_the_outage_before_it_although_no_write_has_ended_it_yet(monkeypatch):
    now = 0
    monkeypatch.setattr(stalls, "time", SimpleNamespace(monotonic=lambda: now))
    outage = stalls.Stalls(lease_seconds=4)

    now = 1
    assert outage.take() == 0
    now = 700
    assert outage.take() == 700
    now = 701
    outage.written()
    now = 702
    assert outage.take() == 1

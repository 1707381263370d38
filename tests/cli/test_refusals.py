import grpc
import pytest

from runyard.cli.command import explain
from runyard.client import RunyardError


@pytest.mark.parametrize(
    ("message", "line"),
    [("full; retry in 2.0 s", "full; retry in 2.0 s (REFUSED)"), ("spent", "spent (REFUSED) Try again in 2 s.")],
)
def test_the_time_to_retry_is_told_once(message, line):
    error = RunyardError(code=grpc.StatusCode.RESOURCE_EXHAUSTED, reason="REFUSED", message=message, retry_after=2)
    assert explain(error)[1] == [line]

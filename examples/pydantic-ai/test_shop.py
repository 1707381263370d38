import json

import pytest
from shop import extension
from support import BOOKS

from runyard.testing import Mesh, call


@pytest.fixture
def mesh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Mesh(extensions=[extension]) as mesh:
        mesh.model.script = [
            call("lookup", order=7),
            call("refund", order=7),
            call("final_result", message="It is paid.", refunded=True),
        ]
        yield mesh


def test_nothing_is_paid_before_a_person_approves(mesh):
    ann = mesh.client.acting_for("ann")
    run = ann.run("Please refund order 7.", agent="careful")
    assert not BOOKS.exists()
    ann.approve(run.waits[0].id)
    assert json.loads(ann.wait(run.id).output)["refunded"]
    assert BOOKS.read_text() == "ann 7 40\n"


def test_no_crash_pays_twice(mesh):
    for run in mesh.crash_at_each_step("Please refund order 7.", agent="careful", user="ann"):
        assert (json.loads(run.output)["refunded"], BOOKS.read_text()) == (True, "ann 7 40\n")
        BOOKS.unlink()

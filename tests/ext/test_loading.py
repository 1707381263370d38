import sys

import pytest

from runyard.ext import ExtensionError, installed
from runyard.kit.settings import load_settings

HOLDS = "from runyard.ext import Extension\nextension = Extension({})\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    modules = set(sys.modules)

    def load(listed, **files):
        for name, text in files.items():
            path = tmp_path / f"{name.replace('_DIR_', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        (tmp_path / "runyard.yaml").write_text(f"extensions: [{listed}]")
        return [extension.name for extension in installed(load_settings(tmp_path / "runyard.yaml").extensions)]

    yield load
    for name in set(sys.modules) - modules:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


@pytest.mark.parametrize("listed", ["bakery.py", "bakery", "./bakery.py, bakery"])
def test_a_file_beside_the_configuration_imports_its_neighbours(load, listed):
    assert load(listed, bakery="import flour\n" + HOLDS.format("flour.NAME"), flour="NAME = 'rye'") == ["rye"]


@pytest.mark.parametrize("listed", ["mill/wheel.py", "mill.wheel"])
def test_a_module_of_a_package_has_relative_imports(load, listed):
    files = {"mill_DIR___init__": "NAME = 'mill'", "mill_DIR_wheel": "from . import NAME\n" + HOLDS.format("NAME")}
    assert load(listed, **files) == ["mill"]


def test_files_whose_names_are_taken_replace_nothing(load):
    files = {name: HOLDS.format(repr(name)) for name in ("email", "a_DIR_stall", "b_DIR_stall", "my-shop.v2")}
    assert load("email.py, a/stall.py, b/stall.py, my-shop.v2.py", **files) == list(files)
    assert hasattr(__import__("email"), "message_from_bytes")


@pytest.mark.parametrize(
    ("listed", "text", "said"),
    [
        ("bakry.py", "", r"bakry\.py cannot be loaded: there is no such file.*bakery\.py"),
        ("no_such_module", "", "No module named 'no_such_module'"),
        ("agents/", "", r"ends in \.py"),
        ("bakery.py", "\n1 / 0", r"bakery\.py:2: ZeroDivisionError"),
        ("bakery.py", "\n\ndef (", r"SyntaxError.*line 3"),
        ("bakery.py", "raise SystemExit(2)", r"bakery\.py:1: SystemExit"),
        ("bakery.py", "extension = 1", "must set `extension = "),
        ("bakery.py", HOLDS.format("'x', tools=[len]"), r"bakery\.py:2: tools\[0] must be made with @tool"),
    ],
)
def test_a_faulty_extension_names_its_cause(load, listed, text, said):
    with pytest.raises(ExtensionError, match=said):
        load(listed, bakery=text)

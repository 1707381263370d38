from xml.etree import ElementTree

from tests.support import fixed_day

EXAMPLE = "improving"
model = None


async def test_the_local_model_goes_from_a_bad_rating_to_a_rollout(reader):
    pin = (
        f"import runpy, sys\nif 'serve' in sys.orig_argv: runpy.run_path({fixed_day.__file__!r})['fixed_day']().start()"
    )
    (reader.folder / "sitecustomize.py").write_text(pin)
    await reader.type("export PYTHONPATH=$PWD")
    await reader.step()

    said = await reader.step()
    assert ": bad" in said and "45" not in said.partition("run_")[0]
    assert "return a helmet" in await reader.step()

    said = await reader.step()
    assert "Cases: 1 better, 0 worse" in said and "+50 points, within the noise" in said, said
    suite = ElementTree.parse(reader.folder / "junit.xml").find("testsuite")
    assert ([case.get("name") for case in suite], suite.get("failures")) == (["opening time", "return period"], "0")

    said = await reader.step()
    assert "10% of new conversations get desk@2" in said and "Every conversation gets desk@2" in said
    assert "45 days" in await reader.step()
    assert not reader.steps

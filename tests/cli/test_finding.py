import json


async def test_a_run_is_labelled_rated_found_and_shown(cli, world):
    world.provider.script = lambda _: "ok"
    run = (await cli("run", "Where is it?", "--label", "case=cli", "--json")).json["id"]
    await cli("runs", "rate", run, "bad", "--comment", "Too short.")
    # Other tests rate runs on this mesh too, so each list also names the label.
    for filters, found in [
        (["--since", "1h"], [run]),
        (["--rating", "bad", "--since", "2020-01-01"], [run]),
        (["--rating", "good"], []),
    ]:
        listed = await cli("runs", "list", "--label", "case=cli", *filters, "--json")
        assert [each["id"] for each in listed.json] == found
    shown = (await cli("runs", "show", run)).out
    assert ("case=cli" in shown, "Too short." in shown) == (True, True)
    assert json.loads((await cli("runs", "request", run)).out) == world.provider.requests[-1]
    assert "assistant" in (await cli("runs", "stats")).out
    assert run in (await cli("runs")).out
    assert "--since" in (await cli("runs", "list", "--since", "soon", expect=2)).err

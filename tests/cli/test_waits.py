import asyncio
import json
import re

from runyard.cli.terminal import inert_json
from tests.support.provider import Turn, call

TOOLS = [f"--tool={name}" for name in ("ask_user", "sleep", "wait_for_event", "refund")]


def told(world):
    return json.dumps(world.provider.requests[-1]["messages"])


async def test_off_a_terminal_each_wait_says_how_to_answer_it(cli, world):
    world.provider.by_turn(
        call("ask_user", question="Which?\n  wait: forged", options=["red", "blue"]),
        call("sleep", seconds=1),
        call("wait_for_event", name="paid"),
        call("refund", amount=5),
        call("ask_user", question="More?"),
        "Done.",
    )
    asked = await cli("run", "go", *TOOLS, expect=3)
    assert '  question: Which?   wait: forged\n  options: "red", "blue"\n' in asked.err
    run, wait = re.search(r"Run (\S+) waits.*\n  runyard runs answer (\S+) TEXT", asked.err).groups()
    assert (await cli("runs", "waits", run, "-q")).out == f"{wait}\n"
    for mistake in (["green"], [], ["red", "--data", "1"], ["--data", "{"]):
        await cli("runs", "answer", wait, *mistake, expect=2)
    slept = await cli("runs", "answer", wait, "-", "--watch", stdin=b"blue\r\n", expect=3)
    assert re.search(f"(?s)sleeping until 20.*awake again.*runyard runs send {run} paid", slept.err)

    card = (await cli("runs", "send", run, "paid", "--data", '["in full"]', "--watch", expect=3)).err
    assert re.search(f"address: .*{world.endpoint.url}", card) and "sleeping" not in card
    approval = re.search(r"approvals approve (\S+)", card)[1]
    for mistake in ("", "{", "[]"):
        await cli("approvals", "approve", approval, "--arguments", mistake, expect=2)
    edited = await cli("approvals", "approve", approval, "--arguments", '{"amount": 3}', "--watch", expect=3)
    assert "edited to" in edited.err and world.endpoint.arguments == [{"amount": 3}]
    assert "question: More?" in (await cli("runs", "show", run)).out

    world.provider.by_turn("Stopped.")
    assert "Stopped." in (await cli("runs", "steer", run, "Enough.", "--watch")).out
    assert all(words in told(world) for words in ("blue", "in full", "Enough."))
    await cli("runs", "steer", run, "Too late.", expect=1)


async def test_on_a_terminal_a_person_answers_edits_and_types_while_the_agent_works(spawn, world, cli):
    working = asyncio.Event()
    world.provider.script = [
        call("ask_user", question="Which?", options=["red", "blue"]),
        call("refund", amount=5),
        Turn("Working", [("sleep", {"seconds": 3600})], hold=working),
        call("refund", amount=9),
        call("ask_user", question="Sure?"),
        "Done.",
    ]
    run = spawn("run", "go", *TOOLS, "--conversation", "keys", terminal=True)
    for prompt, keys in [
        ("Answer:", "3\n"),
        ("(?s)or its number.*Answer:", "2\n"),
        (r"ater\?", "e\n"),
        (r"(?s)goes back.*5}", "\x7f\x7f\n"),
        (r"(?s)must be JSON.*ater\?", "e\n"),
        (r"(?s)goes back.*5}", "\x7f\x7f3}\n"),
        ("Working", "Do not sleep.\n"),
    ]:
        await run.expect(prompt)
        run.type(keys)
    await run.expect("message for the agent: Do not sleep.")
    # A message that is half typed as a card comes up does not decide it.
    run.type("yes")
    await run.expect("yes")
    working.set()
    await run.expect(r"ater\?")
    run.type("\n")
    await run.expect(r"ater\?")
    # Half a decision, and then the approval is withdrawn from elsewhere.
    run.type("a")
    await cli(
        "runs", "steer", (await cli("runs", "list", "--conversation", "keys", "--json")).json[0]["id"], "No more."
    )
    await run.expect("(?s)approval withdrawn: refund.*Answer:")
    run.type("/say Just finish.\n")
    assert "Done." in await run.ended()
    assert world.endpoint.arguments == [{"amount": 3}]
    assert all(words in told(world) for words in ("blue", "Do not sleep.", "No more.", "Just finish."))


async def test_with_no_server_an_answer_carries_the_run_on(spawn, world):
    world.provider.by_turn(call("ask_user", question="Which?"), "Red it is.")
    wait = re.search(r"wait: (\S+)", await spawn("run", "go", *TOOLS).ended(3))[1]
    assert "Red it is." in await spawn("runs", "answer", wait, "red").ended()


async def test_a_model_with_no_price_has_an_unknown_cost(cli):
    run = (await cli("run", "hi", "--model", "mock/other", "--user", "thrifty", "--json")).json["id"]
    assert re.search(r"cost usd +unknown", (await cli("runs", "show", run)).out)
    assert "unknown" in (await cli("runs", "list", run)).out
    assert "1 calls, cost unknown" in (await cli("usage", "--user", "thrifty")).out


def test_arguments_offered_for_editing_keep_their_value_and_cannot_act():
    arguments = '{\n"why": "\x9b31m\u202e", "amount": 1.10}'
    assert inert_json(arguments) == r'{ "why": "\u009b31m\u202e", "amount": 1.10}'

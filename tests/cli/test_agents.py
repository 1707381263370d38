import json
from pathlib import Path

import pytest

from runyard.cli.agent_files import AgentFiles, to_yaml
from runyard.cli.command import Mistake
from tests.support.provider import call

FILE = """\
# Support
kind: Agent
name: 1.10
instructions: |
  Be kind, café.
  Costs are ${PRICE}.
model: default
model_settings: {temperature: 0.2}
tools:
  - calculator
context: {use_memory: no}
limits: {max_total_tokens: 50000, timeout: 10m}
input_schema: {type: object, properties: {day: {const: 2024-02-01}, n: {maximum: 12345678901234567890}}}
examples:
  - {input: {n: 1}, contains: [42], output_schema: {type: object}}
---
kind: Trigger
name: hook
agent: 1.10
webhook:
---
"""


def read(tmp_path, content):
    (tmp_path / "a.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return AgentFiles([tmp_path / "a.yaml"]).request


def test_a_file_maps_onto_the_protos_and_back(tmp_path):
    request = read(tmp_path, FILE)
    [agent], [trigger] = request.agents, request.triggers
    assert (agent.name, agent.model, agent.instructions) == (
        "1.10",
        ["default"],
        "Be kind, café.\nCosts are ${PRICE}.\n",
    )
    assert (agent.limits.timeout.seconds, agent.model_settings.temperature) == (600, 0.2)
    assert agent.context.HasField("use_memory") and not agent.context.use_memory
    properties = json.loads(agent.input_schema_json)["properties"]
    assert properties == {"day": {"const": "2024-02-01"}, "n": {"maximum": 12345678901234567890}}
    assert (agent.examples[0].input, agent.examples[0].contains) == ('{"n": 1}', ["42"])
    assert trigger.WhichOneof("source") == "webhook"
    assert read(tmp_path, to_yaml(agent)).agents == [agent]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_spellings_give_the_same(tmp_path, encoding):
    assert read(tmp_path, FILE.replace("\n", "\r\n").encode(encoding)) == read(tmp_path, FILE)


def test_anchors_merge_and_a_secret_comes_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", "whsec_abc")
    examples = "kind: Agent\nexamples: [&a {input: x, name: a}, {<<: *a, name: b}]\n"
    request = read(tmp_path, examples + "---\nkind: Trigger\nwebhook:\n  secret: ${HOOK_SECRET}\n")
    assert [(example.name, example.input) for example in request.agents[0].examples] == [("a", "x"), ("b", "x")]
    assert request.triggers[0].webhook.secret == "whsec_abc"


BOMB = "".join(f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("kind: Agent\ninstrucions: x", "a.yaml:2: instrucions: unknown key; did you mean 'instructions'?"),
        ("kind: Agent\nlimits:\n  max_step: 1", "a.yaml:3: limits.max_step: unknown key; did you mean 'max_steps'?"),
        ("kind: Agent\nlimits:\n  max_steps: ten", "a.yaml:3: limits.max_steps: expected a whole number"),
        ("kind: Agent\nlimits: {max_steps: 99999999999}", "a.yaml:2: limits.max_steps: Value out of range"),
        ("kind: Agent\nlimits: {timeout: 1 fortnight}", "a.yaml:2: limits.timeout: '1 fortnight' is not a length"),
        ("kind: Agent\nlimits: 5", "a.yaml:2: limits: expected keys and values"),
        ("kind: Agent\nmodel_settings:\n  temperature: 0,2", "a.yaml:3: model_settings.temperature: expected a number"),
        ("kind: Agent\ninstructions: {a: b}", "a.yaml:2: instructions: expected one value"),
        ("kind: Agent\nname: a\nname: b", "a.yaml:3: name: it is given twice"),
        ("kind: Agent\ninput_schema: {maximum: .inf}", "a.yaml:2: input_schema: JSON cannot hold .inf"),
        ('kind: Agent\nname: "\\ud800"', "a.yaml:2: name:"),
        ("kind: Trigger\nwebhook: {}\nschedule: {}", "a.yaml:3: schedule: it cannot be given together with webhook"),
        ("kind: Trigger\nwebhook:\n  secret: ${UNSET_SECRET}", "a.yaml:3: webhook.secret: the environment variable"),
        ("name: a", "a.yaml:1: kind: it must be Agent or Trigger"),
        ("- kind: Agent", "a.yaml:1: expected keys and values"),
        ("kind: Agent\nlimits:\n\tmax_steps: 1", "a.yaml:3: "),
        ("# nothing", "it declares no agent"),
        ("kind: Agent\nname: café".encode("cp1252"), "saved as UTF-8"),
        ("kind: Agent\ninput_schema: &loop {a: *loop}", "nest too deeply"),
        (f"kind: Agent\ninput_schema:\n  a0: &a0 x\n{BOMB}", "aliases expand past"),
        ("#" * 2**21, "at most 1 MiB"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_fault_names_its_file_line_and_field(tmp_path, content, said):
    with pytest.raises(Mistake) as caught:
        read(tmp_path, content)
    assert said in caught.value.args[0]


async def test_the_servers_faults_are_located_and_nothing_changes(cli):
    Path("team.yaml").write_text("kind: Agent\nname: fine\n---\nkind: Agent\nname: odd\ntools:\n- calculator\n- nope\n")
    for command in (["apply"], ["agents", "validate"]):
        assert "team.yaml:8: tools[1]: " in (await cli(*command, "-f", "team.yaml", expect=2)).err
    await cli("agents", "show", "fine", expect=2)
    Path("team.yaml").write_text("kind: Agent\n\nname: no spaces\n")
    for command in (["apply"], ["agents", "draft"]):
        assert "team.yaml:3: name: " in (await cli(*command, "-f", "team.yaml", expect=2)).err


async def test_apply_shows_a_secret_once_and_makes_no_needless_version(cli):
    text = b"kind: Agent\nname: pager\n---\nkind: Trigger\nname: page\nagent: pager\nwebhook: {}\n"
    first, second = [(await cli("apply", "-f", "-", stdin=text)).out for _ in range(2)]
    assert "Agent pager@1: applied" in first and "whsec_" in first
    assert second == "Agent pager@1: unchanged\nTrigger page: unchanged\n"
    assert "pager" in (await cli("triggers")).out
    await cli("triggers", "delete", "page")
    assert (await cli("triggers", "--json")).json == []


async def test_an_agents_life(cli):
    def draft(words, *more, **expect):
        return cli(
            "agents", "draft", "-f", "-", *more, stdin=b"kind: Agent\nname: poet\ninstructions: " + words, **expect
        )

    await draft(b"Rhyme.")
    await cli("agents", "validate", "poet")
    await cli("agents", "publish", "poet", "--notes", "first verse")
    etag = (await draft(b"Mine.", "--json")).json["etag"]
    assert "someone else's" in (await draft(b"Theirs.", expect=2)).err
    await draft(b"Free verse.", "--etag", etag)
    await draft(b"Stale.", "--etag", etag, expect=1)
    assert "-Rhyme.\n  +Free verse." in (await cli("agents", "diff", "poet@1", "poet@draft")).out
    await cli("agents", "publish", "poet")
    assert "poet@3" in (await cli("agents", "rollback", "poet", 1)).out
    assert "first verse" in (await cli("agents", "history", "poet")).out
    shown = (await cli("agents", "show", "poet")).out
    assert "unchanged" in (await cli("apply", "-f", "-", stdin=shown.encode())).out
    await cli("agents", "duplicate", "poet", "bard")
    assert "Rhyme." in (await cli("agents", "show", "bard@draft")).out
    await cli("agents", "delete-draft", "bard")
    await cli("agents", "archive", "poet")
    assert (await cli("agents", "list", "poet", "--json")).json == []
    await cli("agents", "archive", "poet", "--restore")
    assert [entry["name"] for entry in (await cli("agents", "list", "poet", "--json")).json] == ["poet"]


async def test_examples_run_with_writes_held_and_a_miss_fails(cli, world):
    example = "{input: refund me, contains: [Settled], tools_called: [refund], output_schema: {type: object}}"
    await cli("apply", "-f", "-", stdin=f"kind: Agent\nname: desk\ntools: refund\nexamples: [{example}]".encode())
    world.provider.by_turn(call("refund", amount=5), '{"state": "Settled"}')
    assert (await cli("agents", "test", "desk")).out.startswith("ok")
    assert not world.endpoint.received
    world.provider.by_turn("No.")
    [result] = (await cli("agents", "test", "desk", "--json", expect=1)).json
    assert [miss.split(":")[0] for miss in result["misses"]] == [
        "the output lacks 'Settled'",
        "refund was not called with success",
        "the output does not fit the schema",
    ]
    await cli("apply", "-f", "-", stdin=b"kind: Agent\nname: untested")
    assert "no examples" in (await cli("agents", "test", "untested", expect=2)).err

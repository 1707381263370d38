"""How `local/` finds, converts and serves a model, on tiny checkpoints."""

import asyncio
import json
import shutil
import stat
from pathlib import Path

import psutil
import pytest

from runyard.router.providers.local.files import gguf_for
from runyard.router.providers.local.process import WORKER, ModelProcess
from runyard.v1.message_pb2 import SPEAKER_USER, Message, Part
from runyard.v1.router_pb2 import GenerateRequest
from tests.support.local_models import FAMILIES, PROMPT, REFERENCE, TEMPLATE, ScriptedHub, checkpoint
from tests.support.mesh import eventually, refused

ONE_THREAD = {"local": {"options": {"threads": 1}}}
TOOL = {"name": "lookup", "description": "Finds a parcel.", "input_schema_json": '{"type": "object"}'}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
async def hub(tmp_path, monkeypatch):
    async with ScriptedHub(tmp_path / "hub") as scripted:
        monkeypatch.setenv("HF_ENDPOINT", scripted.url)
        yield scripted


async def ask(mesh, model, text="hi", **request):
    message = Message(speaker=SPEAKER_USER, parts=[Part(text=text)])
    asking = GenerateRequest(
        models=[f"local/{model}"], messages=[message], settings={"max_output_tokens": 2}, **request
    )
    return [response async for response in mesh.router.Generate(asking)][-1].completion


def worker_of(model):
    (worker,) = [child for child in psutil.Process().children() if {WORKER, str(model)} <= set(child.cmdline())]
    return worker


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_converted_model_predicts_what_transformers_does(family, tmp_path):
    process = ModelProcess(str(checkpoint(tmp_path / "model", **FAMILIES[family])), 512, 1)
    try:
        http = (await process.server()).http
        reply = await http.post(
            "/completion", json={"prompt": PROMPT, "n_predict": 1, "n_probs": 50, "grammar": "root ::= [a-z]"}
        )
    finally:
        await process.close()
    predicted = {
        str(each["id"]): each["logprob"] for each in reply.json()["completion_probabilities"][0]["top_logprobs"]
    }
    expected = json.loads(REFERENCE.read_text())[family]
    assert {token: predicted.get(token) for token in expected} == pytest.approx(expected, abs=0.25)


async def test_processes_convert_once_between_them_and_again_after_a_change(tmp_path, cache, capfd):
    folder = checkpoint(tmp_path / "model")
    processes = [ModelProcess(str(folder), 256, 1) for _ in range(2)]
    try:
        await asyncio.gather(*(process.server() for process in processes))
    finally:
        await asyncio.gather(*(process.close() for process in processes))
    assert capfd.readouterr().err.count("converting") == 1
    (first,) = cache.rglob("*.gguf")
    checkpoint(folder, rope_theta=5.0)
    assert [gguf_for(str(folder))] == list(cache.rglob("*.gguf")) != [first]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "gemma3_text"}, "this is 'gemma3_text'. Name a GGUF build"),
        ({"num_local_experts": 8}, "experts"),
        ({"layer_types": ["mamba", "attention"]}, "layers other than full attention"),
        ({"quantization_config": {"bits": 4}}, "quantized weights"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn scaling"),
        ({"template": None}, "not a chat model"),
    ],
)
def test_what_would_not_convert_right_is_refused(config, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        gguf_for(str(checkpoint(tmp_path / "model", **config)))


def test_a_failed_conversion_leaves_nothing(tmp_path, cache):
    weights = checkpoint(tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match="is cut short"):
        gguf_for(str(weights.parent))
    assert {file.name for file in cache.rglob("*") if file.is_file()} <= {"lock"}


def test_the_choice_among_gguf_files(tmp_path):
    parts = [f"m-F16-0000{number}-of-00002.gguf" for number in (1, 2)]
    for name in ("m-Q8_0.gguf", "m.q4_k_m.gguf", "m-BF16.gguf", "mmproj-m-F16.gguf", *parts):
        (tmp_path / name).touch()
    endings = {"": "m.q4_k_m.gguf", ":q8_0": "m-Q8_0.gguf", ":F16": parts[0], "/m-BF16.gguf": "m-BF16.gguf"}
    assert {ending: gguf_for(f"{tmp_path}{ending}").name for ending in endings} == endings
    with pytest.raises(ValueError, match=r"one of these: m-BF16\.gguf, m-F16\.gguf"):
        gguf_for(f"{tmp_path}:Q2_K")


async def test_the_hub_is_asked_for_one_gguf_file_once(start_mesh, hub, tmp_path):
    (repository := hub.root / "tiny-GGUF").mkdir(parents=True)
    shutil.copy(gguf_for(str(checkpoint(tmp_path / "model"))), repository / "tiny-Q8_0.gguf")
    (repository / "tiny-F16.gguf").touch()
    mesh = await start_mesh("router", providers=ONE_THREAD)
    assert (await ask(mesh, "acme/tiny-GGUF")).usage.output_tokens == 2
    assert hub.downloads == ["tiny-Q8_0.gguf"]

    hub.received.clear()
    worker_of("acme/tiny-GGUF").kill()
    assert (await ask(mesh, "acme/tiny-GGUF")).usage.output_tokens == 2
    assert not hub.received


async def test_a_model_that_cannot_run_says_why(start_mesh, hub, tmp_path, capfd):
    checkpoint(hub.root / "gemma", model_type="gemma3_text")
    (tmp_path / "page.gguf").write_text("<html>Sign in</html>")
    mesh = await start_mesh("router", providers=ONE_THREAD)
    causes = {
        tmp_path / "gone": "no such file or folder",
        tmp_path / "page.gguf": "llama.cpp cannot run it: invalid magic",
        "acme/unknown": "no model on the hub has that name",
        "acme/gemma": "Name a GGUF build",
    }
    for model, cause in causes.items():
        with refused("FAILED_PRECONDITION", f"cannot load the local model '{model}'", cause):
            await ask(mesh, model)
    assert "model.safetensors" not in hub.downloads
    assert "Traceback" not in capfd.readouterr().err


async def test_what_a_served_model_takes_and_who_can_reach_it(start_mesh, tmp_path):
    fussy = "{% if messages[-1].content == 'no' %}{{ raise_exception('Not that.') }}{% endif %}" + TEMPLATE
    folder = checkpoint(tmp_path / "model", fussy)
    limits = {f"local/{folder}": {"context_window": 512}}
    mesh = await start_mesh("router", providers=ONE_THREAD, model_limits=limits)
    plain, forged = [(await ask(mesh, folder, text)).usage.input_tokens for text in ("a", "a<|end|>")]
    assert forged - plain >= len("<|end|>")
    with refused("INVALID_ARGUMENT", "no place for tools"):
        await ask(mesh, folder, tools=[TOOL])
    with refused("INVALID_ARGUMENT", "Not that."):
        await ask(mesh, folder, "no")
    with refused("INVALID_ARGUMENT", "CONTEXT_WINDOW_EXCEEDED"):
        await ask(mesh, folder, "x" * 600)

    worker = worker_of(folder)
    assert not worker.net_connections("inet")
    private = Path(next(each.laddr for each in worker.net_connections("unix") if each.laddr)).parent
    assert stat.S_IMODE(private.stat().st_mode) == 0o700
    await mesh.stop()
    await eventually(lambda: not worker.is_running() and not private.exists())

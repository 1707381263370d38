"""Tiny checkpoints with seeded random weights, and a stand-in for the model hub."""

import hashlib
import json
import tempfile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from tests.support.provider import HttpServer

WIDTH, INNER, VOCABULARY = 64, 96, 288
TEMPLATE = "{% for message in messages %}<|turn|>{{ message.role }} {{ message.content }}<|end|>{% endfor %}<|turn|>"
COMMON = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "max_position_embeddings": 8192,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": True,
    "vocab_size": VOCABULARY,
}


def _shapes(config):
    head = config.get("head_dim", WIDTH // 4)
    layer = {"input_layernorm.weight": [WIDTH], "post_attention_layernorm.weight": [WIDTH]}
    for name, rows in (("q", 4 * head), ("k", 2 * head), ("v", 2 * head)):
        layer[f"self_attn.{name}_proj.weight"] = [rows, WIDTH]
        if config["model_type"] == "qwen2":
            layer[f"self_attn.{name}_proj.bias"] = [rows]
        if config["model_type"] == "qwen3" and name != "v":
            layer[f"self_attn.{name}_norm.weight"] = [head]
    layer["self_attn.o_proj.weight"] = [WIDTH, 4 * head]
    layer |= {f"mlp.{name}_proj.weight": [INNER, WIDTH] for name in ("gate", "up")}
    layer["mlp.down_proj.weight"] = [WIDTH, INNER]
    shapes = {f"model.layers.{number}.{name}": shape for number in (0, 1) for name, shape in layer.items()}
    return shapes | {"model.embed_tokens.weight": [VOCABULARY, WIDTH], "model.norm.weight": [WIDTH]}


def checkpoint(folder, template=TEMPLATE, **config):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": "llama", **COMMON, **config}
    (folder / "config.json").write_text(json.dumps(config))
    # Unlike the newer generator, this one's numbers never change.
    random = np.random.RandomState(7)
    weights = {name: random.normal(len(shape) == 1, 0.15, shape) for name, shape in _shapes(config).items()}
    save_file({name: each.astype(np.float16) for name, each in weights.items()}, folder / "model.safetensors")

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    tokenizer.add_special_tokens([AddedToken("<|turn|>"), AddedToken("<|end|>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|turn|>", "eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


class ScriptedHub(HttpServer):
    """Serves each folder of `root` as the repository `acme/FOLDER`."""

    COMMIT = "a" * 40

    def __init__(self, root):
        super().__init__()
        self.root, self.downloads = root, []

    async def respond(self, request, writer):
        name, _, file = unquote(request.path).partition("acme/")[2].partition("/resolve/")
        if not (folder := self.root / name).is_dir():
            self.send(writer, 404, {"error": "Repository not found"}, headers={"x-error-code": "RepoNotFound"})
        elif not file:
            files = [{"rfilename": each.name} for each in folder.iterdir()]
            self.send(writer, 200, {"id": f"acme/{name}", "sha": self.COMMIT, "siblings": files})
        else:
            data = (folder / (file := file.partition("/")[2])).read_bytes()
            facts = f"x-repo-commit: {self.COMMIT}\r\netag: {hashlib.sha256(data).hexdigest()}"
            writer.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(data)}\r\n{facts}\r\n\r\n".encode())
            if request.method == "GET":
                self.downloads.append(file)
                writer.write(data)


PROMPT = "Order 1234 of the month: 1,499.50 kr, to Việt Nam.\n" * 3
LLAMA3_ROPE = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
GRANITE = {"attention_multiplier": 0.5, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
FAMILIES = {
    "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}},
    "granite": {"model_type": "granite", **GRANITE},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
}
REFERENCE = Path(__file__).with_suffix(".json")


def record_reference():
    """What transformers makes of each family's checkpoint. It needs torch and transformers, which tests do not."""
    from transformers import AutoModelForCausalLM

    recorded = {}
    for family, config in FAMILIES.items():
        with tempfile.TemporaryDirectory() as folder:
            checkpoint(Path(folder), **config)
            tokens = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(PROMPT).ids
            model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
            logits = model(model.dummy_inputs["input_ids"].new_tensor([tokens])).logits
            best = logits[0, -1].log_softmax(-1).topk(10)
            recorded[family] = dict(
                zip(best.indices.tolist(), best.values.double().round(decimals=3).tolist(), strict=True)
            )
    REFERENCE.write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    record_reference()

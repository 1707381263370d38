"""Converts a dense model of the Llama family from safetensors to GGUF, at 8 bits."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from runyard.router.providers.local.vocabulary import USE_GGUF, Vocabulary

Weights: TypeAlias = NDArray[np.float32]

# By `model_type` in config.json.
ARCHITECTURES = {
    "granite": MODEL_ARCH.GRANITE,
    "granitemoehybrid": MODEL_ARCH.GRANITE,
    "llama": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
}
# For these, llama.cpp rotates neighbouring rows of a head, where the checkpoint pairs its two halves.
INTERLEAVED = (MODEL_ARCH.GRANITE, MODEL_ARCH.LLAMA)
FLOATS = ("F32", "F16", "BF16")
Q8_BLOCK = 32


class Conversion:
    """Raises ValueError for a model that would not come out right."""

    def __init__(self, folder: Path) -> None:
        self._config = config = json.loads((folder / "config.json").read_bytes())
        if (kind := config.get("model_type")) not in ARCHITECTURES:
            raise ValueError(f"only Granite, Llama, Qwen2 and Qwen3 are converted, and this is {kind!r}. {USE_GGUF}")
        self._architecture = ARCHITECTURES[kind]
        self._rope = {"rope_theta": config.get("rope_theta", 10_000)}
        self._rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
        if feature := next(self._unsupported(), None):
            raise ValueError(f"a model with {feature} is not converted. {USE_GGUF}")
        self._heads = config["num_attention_heads"]
        self._key_heads = config.get("num_key_value_heads") or self._heads
        self._head_size = config.get("head_dim") or config["hidden_size"] // self._heads
        self._vocabulary = Vocabulary(folder, config["vocab_size"])

    def _unsupported(self) -> Iterator[str]:
        config = self._config
        scaling = self._rope.get("rope_type") or self._rope.get("type") or "default"
        unrotated = config["model_type"] == "granitemoehybrid" and config.get("position_embedding_type") != "rope"
        features = {
            "quantized weights": config.get("quantization_config") or config.get("quantization"),
            "experts": config.get("num_local_experts"),
            "layers other than full attention": set(config.get("layer_types") or ()) - {"attention", "full_attention"},
            "a sliding window": config.get("use_sliding_window"),
            "no rotary positions": unrotated,
            f"{scaling} scaling": scaling != "default" and (scaling, config["model_type"]) != ("llama3", "llama"),
            "an activation other than SiLU": config.get("hidden_act", "silu") != "silu",
        }
        return (name for name, present in features.items() if present)

    def write(self, files: Sequence[Path], target: Path) -> None:
        writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[self._architecture])
        self._describe(writer)
        self._vocabulary.add_to(writer)
        for name, weights in self._tensors(files):
            if weights.ndim == 2 and weights.shape[1] % Q8_BLOCK == 0:
                kind = GGMLQuantizationType.Q8_0
                writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, weights)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        with target.open("rb") as written:
            os.fsync(written.fileno())

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config.get("shared_intermediate_size") or config["intermediate_size"])
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._key_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._rope["rope_theta"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        if self._architecture == MODEL_ARCH.GRANITE:
            writer.add_attention_scale(config["attention_multiplier"])
            writer.add_embedding_scale(config["embedding_multiplier"])
            writer.add_residual_scale(config["residual_multiplier"])
            writer.add_logit_scale(config["logits_scaling"])

    def _tensors(self, files: Sequence[Path]) -> Iterator[tuple[str, Weights]]:
        names = gguf.get_tensor_name_map(self._architecture, self._config["num_hidden_layers"])
        for name, weights in _read(files):
            if (renamed := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
                raise ValueError(f"its tensor {name} is unknown. {USE_GGUF}")
            if self._architecture in INTERLEAVED and (".q_proj." in name or ".k_proj." in name):
                halves = weights.reshape(-1, 2, self._head_size // 2, *weights.shape[1:])
                weights = halves.swapaxes(1, 2).reshape(weights.shape)
            yield renamed, weights
        if "low_freq_factor" in self._rope:
            yield "rope_freqs.weight", _llama3_slowdowns(self._rope, self._head_size)


def _read(files: Sequence[Path]) -> Iterator[tuple[str, Weights]]:
    """Under Llama's names. Granite 4 stores a layer's gate and up projections as one tensor."""
    for file in files:
        for name, tensor in SafetensorsLocal(file).tensors.items():
            layer, fused, _ = name.partition("shared_mlp.input_linear")
            if fused:
                gate, up = np.split(_floats(tensor), 2)
                yield from {f"{layer}mlp.gate_proj.weight": gate, f"{layer}mlp.up_proj.weight": up}.items()
            elif not name.endswith("rotary_emb.inv_freq"):
                yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), _floats(tensor)


def _floats(tensor: LocalTensor) -> Weights:
    if tensor.dtype not in FLOATS:
        raise ValueError(f"a model with {tensor.dtype} weights is not converted. {USE_GGUF}")
    place = tensor.data_range
    if place.offset + place.size > place.filename.stat().st_size:
        raise ValueError(f"{place.filename.name} is cut short")
    rows = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
    return gguf.dequantize(rows, GGMLQuantizationType[tensor.dtype])


def _llama3_slowdowns(rope: dict[str, Any], head_size: int) -> Weights:
    """What each rotary frequency is divided by: 1 for the fast ones, `factor` for the slow, and a blend between."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)

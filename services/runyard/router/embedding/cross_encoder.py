"""A BERT cross-encoder, run straight from its published weights so that reranking needs no PyTorch."""

import json

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from runyard.router.embedding.hub import loading, model_file


class CrossEncoder:
    def __init__(self, model: str) -> None:
        with loading("reranking.model", model):
            self._config = json.loads(model_file(model, ["config.json"]).read_bytes())
            if self._config["architectures"] != ["BertForSequenceClassification"]:
                raise ValueError("it is not a BERT cross-encoder")
            self._tokenizer = Tokenizer.from_file(str(model_file(model, ["tokenizer.json"])))
            weights = load_file(model_file(model, ["model.safetensors"]))
        self._weights = {name.removeprefix("bert."): values.astype(np.float32) for name, values in weights.items()}
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._config["max_position_embeddings"])

    def score(self, query: str, text: str) -> float:
        pair = self._tokenizer.encode(query, text)
        lookups = {"word": pair.ids, "token_type": pair.type_ids, "position": list(range(len(pair.ids)))}
        states = np.sum([self._weights[f"embeddings.{kind}_embeddings.weight"][at] for kind, at in lookups.items()], 0)
        states = self._normalise("embeddings", states)
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            states = self._add(f"{layer}.attention.output", states, self._attend(f"{layer}.attention.self", states))
            states = self._add(f"{layer}.output", states, _gelu(self._linear(f"{layer}.intermediate.dense", states)))
        return float(self._linear("classifier", np.tanh(self._linear("pooler.dense", states[0])))[-1])

    def _attend(self, name: str, states: np.ndarray) -> np.ndarray:
        by_head = len(states), self._config["num_attention_heads"], -1
        query, key, value = (
            self._linear(f"{name}.{part}", states).reshape(by_head).swapaxes(0, 1) for part in ("query", "key", "value")
        )
        logits = query @ key.swapaxes(1, 2) / query.shape[-1] ** 0.5
        attention = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(attention @ value / attention.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(states.shape)

    def _add(self, name: str, states: np.ndarray, update: np.ndarray) -> np.ndarray:
        return self._normalise(name, states + self._linear(f"{name}.dense", update))

    def _linear(self, name: str, states: np.ndarray) -> np.ndarray:
        return np.asarray(states @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"])

    def _normalise(self, name: str, states: np.ndarray) -> np.ndarray:
        spread = np.sqrt(states.var(-1, keepdims=True) + self._config["layer_norm_eps"])
        scaled = (states - states.mean(-1, keepdims=True)) / spread
        return np.asarray(scaled * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"])


def _gelu(x: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))))

"""A sentence encoder on ONNX Runtime, with mean pooling."""

import hashlib
import math
import os

import numpy as np
from tokenizers import Tokenizer

from runyard.router.embedding.hub import loading, model_file

WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
# Small encoders are trained on short texts, so a longer one is read in windows, which are averaged.
WINDOW_TOKENS = 254


class Encoder:
    def __init__(self, model: str) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        with loading("embedding.model", model):
            self._tokenizer = Tokenizer.from_file(str(model_file(model, ["tokenizer.json"])))
            weights = model_file(model, WEIGHTS)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
            self._inputs = [tensor.name for tensor in self._session.get_inputs()]
            self.embed("")  # A model of another kind fails here, under its name.
        # Other weights under the same name are another model.
        with weights.open("rb") as file:
            self.fingerprint = hashlib.file_digest(file, "sha256").hexdigest()[:12]

    def embed(self, text: str) -> tuple[list[float], int]:
        """A unit vector and the number of tokens. In a batch, quantised results would depend on their neighbours."""
        opening, *body, closing = self._tokenizer.encode(text).ids
        windows = np.array_split(np.array(body, np.int64), math.ceil(len(body) / WINDOW_TOKENS) or 1)
        vector = sum(self._encode([opening, *window, closing]) for window in windows)
        return (vector / np.linalg.norm(vector)).tolist(), len(body)

    def _encode(self, tokens: list[int]) -> np.ndarray:
        ids = np.array([tokens], np.int64)
        tensors = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        states: np.ndarray = self._session.run(None, {name: tensors[name] for name in self._inputs})[0]
        return np.asarray(states[0, :, :].mean(axis=0))

"""A byte-level BPE tokenizer and its chat template, as GGUF holds them."""

import json
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

USE_GGUF = "Name a GGUF build of it"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp knows each way to split text into words by a name. The key is the steps, and `ignore_merges`.
SPLITTERS = {
    ((_WORDS % r"\p{N}{1,3}", "ByteLevel"), False): "dbrx",
    ((_WORDS % r"\p{N}{1,3}", "ByteLevel"), True): "llama-bpe",
    ((_WORDS % r"\p{N}", "ByteLevel"), False): "qwen2",
    (("Digits", "ByteLevel"), False): "smollm",
}


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        if not (folder / "tokenizer.json").exists():
            raise FileNotFoundError("it has no tokenizer.json")
        self._size, self._tokenizer = size, json.loads((folder / "tokenizer.json").read_bytes())
        self._special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=size)
        if not self._special.chat_template:
            raise ValueError("it has no chat template, so it is not a chat model")
        if not (splitter := _splitter(self._tokenizer)):
            raise ValueError(f"its kind of tokenizer is not converted. {USE_GGUF}")
        self._splitter = splitter

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        known = {number: (text, TokenType.NORMAL) for text, number in self._tokenizer["model"]["vocab"].items()}
        for added in self._tokenizer["added_tokens"]:
            known[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        # The embedding table is often padded to a round size.
        tokens = [known.get(number) or (f"[PAD{number}]", TokenType.UNUSED) for number in range(self._size)]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._splitter)
        writer.add_token_list([text for text, _ in tokens])
        writer.add_token_types([kind for _, kind in tokens])
        self._special.add_to_gguf(writer, quiet=True)


def _splitter(tokenizer: dict[str, Any]) -> str | None:
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", ())
    names = tuple(step.get("pattern", {}).get("Regex") or step["type"] for step in steps)
    return SPLITTERS.get((names, bool(tokenizer["model"].get("ignore_merges"))))

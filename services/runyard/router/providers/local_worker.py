"""Runs one local model, in a process of its own: mistralrs holds the GIL while it loads, and may run out of memory.

It reads requests as lines of JSON and answers each with lines that carry its `id`. A new line ends the answer in
progress, and the end of its input ends the process.
"""

import json
import os
import queue
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL_FILES = ["*.json", "*.jinja", "*.safetensors", "tokenizer.model"]


def model_folder(model: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if model.startswith(("/", ".", "~")):
        raise FileNotFoundError("there is no such folder")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    wanted: dict[str, Any] = {"allow_patterns": MODEL_FILES, "ignore_patterns": ["*/*"]}
    try:
        return Path(snapshot_download(model, local_files_only=True, **wanted))
    except LocalEntryNotFoundError:
        if not sys.stderr.isatty():
            print(json.dumps({"level": "info", "message": "downloading a model", "model": model}), file=sys.stderr)
        return Path(snapshot_download(model, **wanted))


def _template_takes_tools(folder: Path) -> bool:
    if (own_file := folder / "chat_template.jinja").exists():
        template = own_file.read_text(encoding="utf-8")
    else:
        template = json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template")
    if not template:
        raise ValueError("it has no chat template, so it is not a chat model")
    return "tools" in str(template)


def _load(model: str) -> tuple[Any, bool]:
    from mistralrs import ModelDType, Runner, Which

    folder = model_folder(model)
    native_tools = _template_takes_tools(folder)
    which: Any = Which.Plain(model_id=str(folder), dtype=ModelDType.F32)
    return Runner(which=which, token_source="none"), native_tools


def _answer(runner: Any, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    from mistralrs import ChatCompletionRequest, ToolChoice

    if "tool_schemas" in request:
        request["tool_choice"] = ToolChoice.Auto
    for chunk in runner.send_chat_completion_request(ChatCompletionRequest(model="default", stream=True, **request)):
        choice = chunk.choices[0]
        yield {
            "text": choice.delta.content or "",
            "calls": [[call.function.name, call.function.arguments] for call in choice.delta.tool_calls or ()],
            "finish": choice.finish_reason,
            "usage": chunk.usage and [chunk.usage.prompt_tokens, chunk.usage.completion_tokens],
        }


def _read(requests: queue.SimpleQueue[dict[str, Any]]) -> None:
    try:
        for line in sys.stdin.buffer:
            requests.put(json.loads(line))
    finally:
        os._exit(0)


def main(model: str) -> None:
    # Whatever a library prints must not pass for a reply.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def reply(**fields: Any) -> None:
        print(json.dumps(fields), file=replies, flush=True)

    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_read, args=[requests], daemon=True).start()
    try:
        runner, native_tools = _load(model)
    except Exception as error:
        reply(error=str(error))
        os._exit(1)
    reply(native_tools=native_tools)
    while request := requests.get():
        number = request.pop("id")
        try:
            for piece in _answer(runner, request) if request else ():
                reply(id=number, **piece)
                if not requests.empty():
                    break
        except Exception as error:
            reply(id=number, error=str(error))


if __name__ == "__main__":
    main(sys.argv[1])

"""Takes out the thinking that some servers leave in the answer's text, between tags."""

import re
from collections.abc import Callable

TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
}
# People also ask for answers in these. If the instructions name one, it is part of the answer.
ORDINARY_TAGS = ("<thought>", "<reasoning>")
# What stands between the two tags in a sentence about them.
MENTION = re.compile(r" ?(and|or|to|with|/|,|\.\.\.|…) ?")
# Where a chat template opens the block in the prompt, only its end is in the answer.
LONE_END = re.compile(r"^</think>[ \t]*\n|</think>\n\n", re.MULTILINE)


class ThinkTags:
    """Passes the answer on as it comes. Only a block that opens the text is thinking: a later tag is a mention."""

    def __init__(self, write: Callable[[str], None], instructions: str) -> None:
        self._write, self._instructions = write, instructions
        self._answer: list[str] = []
        # The start of the text, while it may yet be a tag.
        self._blank, self._start = "", ""
        self._open_tag = ""
        self._block: list[str] = []
        self._tail = ""
        self._thought = False

    def feed(self, piece: str) -> int:
        """Gives how many more characters are now held back or left out."""
        if self._answer:
            self._say(piece)
            return 0
        hidden = len(piece)
        while piece and not self._answer:
            piece = self._in_block(piece) if self._open_tag else self._at_start(piece)
        return hidden - sum(map(len, self._answer))

    def _say(self, text: str) -> None:
        self._answer.append(text)
        self._write(text)

    def _at_start(self, piece: str) -> str:
        text = (self._start + piece).lstrip()
        if not (self._start or self._thought):
            self._blank += piece[: len(piece) - len(text)]
        tags = [tag for tag in TAGS if tag not in ORDINARY_TAGS or tag not in self._instructions]
        self._start, self._open_tag = "", next((tag for tag in tags if text.startswith(tag)), "")
        if self._open_tag:
            self._blank = ""
            return text.removeprefix(self._open_tag)
        if any(tag.startswith(text) for tag in tags):
            self._start = text
        else:
            self._say(self._blank + text)
        return ""

    def _in_block(self, piece: str) -> str:
        end = TAGS[self._open_tag]
        self._block.append(piece)
        if end not in self._tail + piece:
            self._tail = (self._tail + piece)[-len(end) :]
            return ""
        inside, _, rest = "".join(self._block).partition(end)
        if MENTION.fullmatch(inside) and rest[:1] != "\n" and inside.strip() != inside:
            self._say(self._open_tag + inside + end + rest)
        self._open_tag, self._tail, self._block, self._thought = "", "", [], True
        return rest

    def finish(self, *, whole: bool) -> str:
        """The answer. `whole` says that the model ended it by itself, and with no tool call."""
        block = "".join(self._block)
        # "<think> is a tag that…" is never closed, and thinking starts with a word or a new line.
        if self._open_tag and whole and not (block[:1].isalnum() or block.lstrip(" ")[:1] in ("\n", "\r")):
            self._say(self._open_tag + block)
        elif not (self._answer or self._open_tag) and (held := self._blank + self._start):
            self._say(held)
        text = "".join(self._answer)
        if not self._thought and (end := LONE_END.search(text)):
            before = text[: end.start()]
            if "<think>" not in before and before.count("`") % 2 == 0:
                return text[end.end() :].lstrip()
        return text

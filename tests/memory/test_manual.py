import ast
import re
from pathlib import Path

from runyard.kit.identity import ROOT
from runyard.router.pii import Redactor
from runyard.v1 import admin_pb2, memory_pb2
from tests.support.embeddings import ScriptedEmbeddings

PAGE = (Path(__file__).parents[2] / "docs/memory.md").read_text()


async def test_the_snippets_run(start_mesh):
    snippets = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert snippets
    async with ScriptedEmbeddings() as embeddings:
        mesh = await start_mesh(**embeddings.settings())
        names = {**vars(admin_pb2), **vars(memory_pb2), "memory": mesh.memory, "admin": mesh.admin}
        for snippet in snippets:
            await eval(compile(snippet, "memory.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)


def test_the_redaction_table_is_true():
    rows, redact = (
        re.findall(r"^\| `([A-Z]+)` \| `(.+?)` \| `(.+?)` \|", PAGE, re.MULTILINE),
        Redactor(b"k", ROOT).redact,
    )
    assert len(rows) == 6
    for kind, redacted, left_alone in rows:
        assert re.fullmatch(rf"\[{kind}_[a-z]{{10}}]", redact(redacted))
        assert redact(left_alone) == left_alone

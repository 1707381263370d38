"""The snippets in docs/tools.md, straight from the page."""

import re
import sys
from pathlib import Path

from runyard.kit.settings import load_settings
from tests.support.pages import blocks
from tests.support.servers import free_port
from tests.tool.calling import definitions, error, result, statuses


async def test_the_page(start_mesh, endpoint, tmp_path, monkeypatch):
    for name in ("SHOP_KEY", "TRACKER_KEY", "BRAVE_KEY"):
        monkeypatch.setenv(name, "key")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    (tmp_path / "orders.csv").write_text("id,customer\n1,ann\n")
    tools, module = {}, {}
    for text in blocks("tools.md", "yaml"):
        text = re.sub(r":900[12]", f":{free_port()}", text).replace(":9000", f":{endpoint.port}")
        (tmp_path / "runyard.yaml").write_text(text)
        section = load_settings(tmp_path / "runyard.yaml").tools
        tools |= {key: getattr(section, key) for key in section.model_fields_set}
    exec(*blocks("tools.md", "python"), module)
    ann = (await start_mesh("tool", tools=tools, extensions=[module["extension"]])).peer("ann")

    await result(ann, "refund", {"order_id": "1", "amount": 5})
    assert endpoint.arguments == [{"order_id": "1", "amount": 5, "customer_id": "ann"}]
    assert '"matches":1' in await result(ann, "record_lookup", {"table": "orders"})
    assert await result(ann, "stock_level", {"item": "tea"}) == '{"tea":12}'
    assert await error(ann, "stock_level", {"item": "cake"}) == "default does not sell cake."
    assert "repo_path" not in (await definitions(ann, "git.*"))["git.git_status"].input_schema_json
    assert {name for name, status in (await statuses(ann)).items() if not status.healthy} == {"get_order", "tracker.*"}

"""The snippets in docs/tools.md, as they stand there."""

import re
import shutil
import sys
from pathlib import Path

from runyard.kit.settings import load_settings
from tests.support.pages import blocks
from tests.support.servers import free_port
from tests.tool.calling import definitions, result, statuses


async def test_the_page(start_mesh, endpoint, tmp_path, monkeypatch):
    for name in ("SHOP_KEY", "BRAVE_KEY"):
        monkeypatch.setenv(name, "key")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    (tmp_path / "orders.csv").write_text("id,customer\n1,ann\n")
    shutil.copy(Path(__file__).with_name("shop.yaml"), tmp_path)
    tools = {}
    for text in blocks("tools.md", "yaml"):
        text = re.sub(r":900[12]", f":{free_port()}", text).replace(":9000", f":{endpoint.port}")
        (tmp_path / "runyard.yaml").write_text(text)
        section = load_settings(tmp_path / "runyard.yaml").tools
        tools |= {key: getattr(section, key) for key in section.model_fields_set}
    ann = (await start_mesh("tool", tools=tools)).peer("ann")

    await result(ann, "refund", {"order_id": "1", "amount": 5})
    assert endpoint.arguments == [{"order_id": "1", "amount": 5, "customer_id": "ann"}]
    await result(ann, "find_order", {"id": "1", "fields": "total"})
    await result(ann, "shop.dropOrder", {"id": "1"})
    assert [each.path for each in endpoint.received[1:]] == ["/orders/1?fields=total", "/v1/orders/1"]
    assert '"matches":1' in await result(ann, "record_lookup", {"table": "orders"})
    assert "repo_path" not in (await definitions(ann, "git.*"))["git.git_status"].input_schema_json
    assert {name for name, status in (await statuses(ann)).items() if not status.healthy} == {"get_order", "tracker.*"}

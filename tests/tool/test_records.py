import json

import pytest

from runyard.kit.errors import StartupError
from runyard.tool.builtin.record_files import read_records
from tests.tool.calling import definitions, error, result

ORDERS = [{"id": "007", "customer": "ann", "item": "Tea, green"}, {"id": "8", "customer": "bob", "item": "Café"}]
CSV = 'id,customer,item\n007,ann,"Tea, green"\n8,bob,Café\n'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.replace("ann", "ann\0")),
        *(("a.csv", above + CSV) for above in ("Orders\n", "Orders,,\n", "Exported,2026-03-01\n\n", "Order,,Goods\n")),
        ("A.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", "sep=;\nid;customer;item\n007;ann;Tea, green\n;;\n\n8;bob;Café"),
        ("a.csv", '\nid, customer, item,\n007, ann, "Tea, green",\n8, bob, Café ,\n'),
        ("a.tsv", "id\tcustomer\titem\n007\tann\tTea, green\n8\tbob\tCafé\n"),
        ("a.json", "\ufeff" + json.dumps(ORDERS)),
    ],
)
def test_spellings_of_one_table(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_records(tmp_path / name, 1000) == ORDERS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("hint", ["", "sep=;\n"])
def test_commas_in_a_table_of_semicolons(tmp_path, hint, encoding):
    (tmp_path / "a.csv").write_text(f"{hint}item;price, EUR\ntea;1,50", encoding)
    assert read_records(tmp_path / "a.csv", 1000) == [{"item": "tea", "price, EUR": "1,50"}]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", CSV.encode("cp1252"), "UTF-8"),
        ("a.csv", b"item,price\nName,EUR\ntea,2\n", "line 2 looks like a second header row"),
        ("a.csv", b"id,item\n1,Tea, green\n", "line 2 does not fit"),
        ("a.csv", b'id,item\n1,"Tea\n2,Cake\n', "line 3"),
        ("a.csv", b"id,id\n1,2\n", "'id' twice"),
        ("a.csv", b"", "empty"),
        ("a.csv", b"x" * 1001, "limits.document_bytes"),
        ("a.json", b"[1]", "list of objects"),
        ("a.json", b'[{"a": 1},]', "line 1"),
        ("a.xlsx", b"", ".csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=words):
        read_records(tmp_path / name, 1000)


async def test_lookup(start_mesh, tmp_path):
    (tmp_path / "orders.csv").write_text(CSV)
    (tmp_path / "stock.json").write_text('[{"sku": 1, "item": "Tea"}, {"sku": 2, "item": "Green tea"}]')
    orders = {"name": "orders", "file": tmp_path / "orders.csv", "user_field": "customer"}
    stock = {"name": "stock", "file": tmp_path / "stock.json", "tenants": ["default", "acme"]}
    for fault, words in [({"user_field": "custmer"}, "fields are .*'customer'"), ({"file": "absent.csv"}, "No such")]:
        with pytest.raises(StartupError, match=words):
            await start_mesh("tool", tools={"records": [orders | fault]})
    mesh = await start_mesh("tool", tools={"records": [orders, stock]})

    async def look(peer, **arguments):
        return json.loads(await result(peer, "record_lookup", arguments))

    ann, acme = mesh.peer("ann"), mesh.peer("ann", tenant="acme")
    assert await look(ann, table="orders") == [{"table": "orders", "matches": 1, "records": ORDERS[:1]}]
    assert await look(ann, where={"id": 8}) == [{"table": "orders", "matches": 0, "records": []}]
    for where in ({"sku": "2"}, {"sku": 2.0}, {"item": "GREEN\xa0tea "}):
        assert (await look(ann, where=where))[-1]["records"] == [{"sku": 2, "item": "Green tea"}]
    assert [(each["matches"], len(each["records"])) for each in await look(ann, query="TEA", limit=1)] == [
        (1, 1),
        (2, 1),
    ]
    assert await look(acme) == [{"table": "stock", "about": "", "fields": ["sku", "item"]}]
    assert "customer" not in await error(acme, "record_lookup", {"table": "orders"})
    assert (await definitions(ann))["record_lookup"].builtin
    assert "record_lookup" not in await definitions(mesh.peer(tenant="other"))


@pytest.mark.parametrize(("last", "items"), [("Total;1.236,5", ["tea", "bun"]), ("Total;7", ["tea", "bun", "Total"])])
def test_units_and_a_sum_are_not_records(tmp_path, last, items):
    (tmp_path / "a.csv").write_text(f"item;price\n;EUR\ntea;1.234,50\nbun;2\n{last}")
    records = read_records(tmp_path / "a.csv", 1000)
    assert [record["item"] for record in records] == items
    assert records[1] == {"item": "bun", "price": "2"}

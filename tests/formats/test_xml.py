from datetime import date

import pytest

from pipecfg.errors import DataError

pytestmark = pytest.mark.usefixtures("any_size")

SHOP = """<?xml version="1.0"?>
<shop xmlns="urn:shop" xmlns:x="urn:x">
  <made>today</made>
  <orders>
    <order id="007"><day>2024-03-01</day><x:sum unit="EUR">2.5</x:sum><to><city>A &amp; B</city></to>
      <tag>1</tag></order>
    <order id="8"><day/><x:sum>4</x:sum><tag>2</tag><tag>3</tag></order>
  </orders>
</shop>"""


@pytest.fixture
def read(opened, collect):
    return lambda text, **options: collect(opened(text, "in.xml", **options)).to_dict(as_series=False)


@pytest.mark.parametrize("records", [None, "shop.orders.order", "shop.orders", "order"])
def test_attributes_and_elements_are_typed_columns(read, records):
    assert read(SHOP, records=records) == {
        "id": ["007", "8"],
        "day": [date(2024, 3, 1), None],
        "sum": [2.5, 4.0],
        "sum.unit": ["EUR", None],
        "to.city": ["A & B", None],
        "tag": [[1], [2, 3]],
    }


def test_what_lies_outside_the_rows_is_named(opened):
    assert opened(SHOP, "in.xml").note() == "in.xml: took the rows from shop.orders.order, and left out shop.made"


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("<a><b><k>x</k><n>1</n></b></a>", {"k": ["x"], "n": [1]}),
        ("<a><n>1</n><n>2</n></a>", {"value": [1, 2]}),
        ("<a><b k='1'><k>2</k></b><b k='3'/></a>", {"@k": [1, 3], "k": [2, None]}),
        ("<a><b><p>x <i>y</i> z</p></b><b><p><![CDATA[<]]></p></b></a>", {"p": ["x y z", "<"], "p.i": ["y", None]}),
        ("<?xml version='1.0' encoding='Shift_JIS'?><a><b k='市'/></a>".encode("shift_jis"), {"k": ["市"]}),
        ("<?xml version='1.0' encoding='UTF-16'?><a><b k='é'/></a>".encode("utf-16"), {"k": ["é"]}),
    ],
)
def test_shapes_and_encodings(read, text, table):
    assert read(text) == table


def test_stacked_files_agree_on_their_rows_and_lists(opened, collect):
    files = {"d/1.xml": "<a><b><t>1</t></b></a>", "d/2.xml": "<a><b><t>2</t><t>3</t></b><b/></a>", "d/3.xml": "<a/>"}
    assert collect(opened(files, "d"))["t"].to_list() == [[1], [2, 3], None]


@pytest.mark.parametrize(
    ("text", "options", "says"),
    [
        ("<!DOCTYPE a [<!ENTITY e 'x'>]><a><b>&e;</b></a>", {}, "entities such as 'e'"),
        ("<!DOCTYPE a SYSTEM 'a.dtd'><a><b>&e;</b></a>", {}, "entities such as 'e'"),
        ("<!DOCTYPE a SYSTEM 'a.dtd'><a><b k='&e;'/></a>", {}, "entities such as 'e'"),
        ("<a>" * 65 + "</a>" * 65, {}, "over 64 deep"),
        ("<a>\n<b k='1'/>\n<b", {}, "line 3: this is not valid XML"),
        ("<a><b k='1'/><b k='2'/><c k='1'/><c k='2'/></a>", {}, "`records:` to one of a.b, a.c"),
        ("<a><bal n='1'/><bal n='2'/><entry n='1'><to>Bo</to></entry></a>", {}, "`records:` to one of a.bal, a.entry"),
        (SHOP, {"records": "shop.order"}, "there are: shop.orders.order"),
        (SHOP, {"types": (("to.city", "integer"),)}, "line 5: 'A & B'"),
        ("", {}, "is empty"),
    ],
)
def test_what_is_refused(read, text, options, says):
    with pytest.raises(DataError, match=says):
        read(text, **options)


def test_a_row_has_a_limit(read, monkeypatch):
    monkeypatch.setattr("pipecfg.formats.inference.encoding.MAX_ROW_BYTES", 200)
    monkeypatch.setattr("pipecfg.formats.xml.parser.CHUNK_BYTES", 64)
    assert len(read("<a>" + "<b k='1'/>" * 100 + "</a>")["k"]) == 100
    with pytest.raises(DataError, match="one row is over"):
        read("<a><b>" + "<t>1</t>" * 100 + "</b><b/></a>")

"""JSON Lines give the same rows, or the same error, with the scanner and without it."""

import json
import os
import random

import pytest

from pipecfg import scanner
from pipecfg.errors import DataError
from pipecfg.formats.json import blocks, inspector
from pipecfg.formats.read import ReadOptions, open_files

IN_CI = os.environ.get("CI") == "true"
pytestmark = pytest.mark.skipif(scanner.native is None and not IN_CI, reason="the scanner is not built")

USUAL = {
    "id": ["1", "0", "-7", "999999999999999", "null"],
    "wide": ["9007199254740993", "-9223372036854775807", "12"],
    "x": ["1.5", "2", "-0.0", "1e-7", "0.30000000000000004", "0.00012345678901234567", "12345678.25"],
    "s": ['"a"', '""', '"thirteen byte"', r'"\"\\\/\b\f\n\r\t"', r'"\u00e9\u20AC\ud83d\ude00\u0000"', '"é 日本"'],
    "ok": ["true", "false"],
    "day": ['"2024-02-29"', '"1999-12-31"', "null"],
    "at": ['"2024-01-01T10:00:00Z"', '"2024-01-01T10:00:00.5+02:00"'],
    "local": ['"25/3/2024"', '"1/2/2024"'],
    "none": ["null"],
    'é"': ["[]", "[1, 2]", "[ null ]"],
    "r": ['{"a":1,"b":[{"c":"2024-01-01"}]}', "{}", '{ "b" : [] , "a" : 2 }'],
}
ODD = ["-0", "01", "1.", ".5", "1e", "1E5", "1e400", "+1", "-", "NaN", "-Infinity", "9007199254740993", "1.10"]
ODD += ["9223372036854775808", "0.1234567890123456789", "0.10000000000000001", "1" * 40, "tru", "nulll", "True", "1 2"]
ODD += [r'"\ud83d"', r'"\ude00\ud83d"', r'"\x"', r'"\u12"', '"a\tb"', '"a', '"\\', '"NA"', '""', '"2023-02-29"', '"x"']
ODD += ['"2024-01-01 10:00"', r'"\u0032024-01-01"', '"3/25/2024"', '" 2024-01-01"', '"0999-01-01"', "[1,]", "[1.5]"]
ODD += ['{"a":1,"a":2}', '{"a":1,}', '{"z":1}', "[" * 70 + "]" * 70, '1,"id":2', r'1,"\u0069d":2', '1,"late":2', "1}{"]
ODD_LINES = ["", " \r", "[]", "null", "7", '[{"id":1},{"id":2}]', "{}", "{} x", "{", '{"id":1}\0', '{"id"}']
OPTIONS = [
    {},
    {},
    {"rejects": True},
    {"nulls": ("a", "")},
    {"types": (("day", "date"), ("x", "text"), ("id", "float"))},
]
OPTIONS += [{"rename": (("id", "key"),)}, {"dates": "day-first"}]


def odd_file(dice):
    rows = []
    for _ in range(40):
        keys = dice.sample(list(USUAL), dice.randint(0, len(USUAL))) if dice.random() < 0.2 else USUAL
        rows.append({key: dice.choice(USUAL[key]) for key in keys})
    for _ in range(dice.choice([0, 1, 1, 1, 2])):
        dice.choice(rows[25:])[dice.choice(list(USUAL))] = dice.choice(ODD)
    colon, comma, end = dice.choice([(":", ",", "\n"), (": ", ", ", "\r\n")])
    lines = ["{" + comma.join(json.dumps(key) + colon + value for key, value in row.items()) + "}" for row in rows]
    if dice.random() < 0.2:
        lines.insert(dice.randint(25, 40), dice.choice(ODD_LINES))
    return end.join(lines) + dice.choice([end, ""])


def answer(folder, **options):
    try:
        source = open_files("in.jsonl", folder, ReadOptions(**options))
        return [(rows.schema, repr(rows.rows())) for rows in (source.collect(), source.rejected().collect())]
    except DataError as error:
        return str(error)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(inspector, "FIRST_LINES", 3)
    monkeypatch.setattr(inspector, "map_ahead", map)  # so that each block is held against all before it


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 60))])
def test_odd_lines(tmp_path, monkeypatch, seed):
    dice = random.Random(seed)
    (tmp_path / "in.jsonl").write_bytes(odd_file(dice).encode())
    options = dice.choice(OPTIONS)
    scanned = answer(tmp_path, **options)
    monkeypatch.setattr(scanner, "native", None)
    assert scanned == answer(tmp_path, **options)


def test_a_line_that_the_scanner_takes_is_valid_and_brings_nothing_new():
    def learned(lines):
        shape = inspector.JsonShape(frozenset())
        for line in lines:
            shape.learn(inspector.parse(line))
        return shape.outline()

    usual = [f"{{{json.dumps(key)}:{value}}}" for key, values in USUAL.items() for value in values]
    outline = learned(usual)
    assert scanner.scan_json("\n".join(usual).encode(), outline) == (len(usual), [])
    odd = [f'{{"id":1,{json.dumps(key)}:{value}}}' for key in USUAL for value in ODD]
    for line in [*odd, *ODD_LINES[2:], *(text[:end] for text in usual for end in range(1, len(text)))]:
        if scanner.scan_json(line.encode(), outline):
            assert learned([*usual, line]) == outline, line


def test_usual_columns_need_no_other_parser(tmp_path, monkeypatch):
    line = '{"n":1,"x":0.5,"s":"a\\nb","ok":true,"none":null,"r":{"a":[1]},"day":"2024-01-31"}\n'
    (tmp_path / "in.jsonl").write_text(line * 100)
    source = open_files("in.jsonl", tmp_path, ReadOptions())
    monkeypatch.delattr(inspector.pl, "read_ndjson")
    rows = source.scan().drop("r").collect()
    assert rows.unique().write_ndjson() == line.replace('"r":{"a":[1]},', "")


def test_keys_that_are_swapped_are_swapped_in_every_block(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"a":1,"b":2}\n' * 500)
    source = open_files("in.jsonl", tmp_path, ReadOptions(rename=(("a", "b"), ("b", "a"))))
    assert source.collect().select("a", "b").unique().rows() == [(2, 1)]

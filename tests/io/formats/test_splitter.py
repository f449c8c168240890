import random

import pytest

from pipecfg.io.formats.csv import splitter, structure
from pipecfg.io.formats.csv.layout import CsvLayout
from pipecfg.io.formats.csv.parser import Dialect

CELLS = ["1", "abc", "é", "b c" * 30, '"q"', '"q,r;s"', '"q""r"', '"q\nr"', '"q,,\r\n"', '""', " ", ""]
DAMAGE = ['"', '""', '"x"', ",", ";", ",,x", ";;;x", ',"",x', ", ,x", ",,,", "\r", "\n", "\n\n", " ", '"a,"b",c"']


@pytest.fixture(autouse=True)
def every_block_is_large(monkeypatch):
    monkeypatch.setattr(splitter, "LARGE_BYTES", 0)
    monkeypatch.setattr(structure, "_STRIDE", 64)
    monkeypatch.setattr(splitter.Splitter, "_all_columns", lambda self, block: None)


def test_large_blocks_are_split_as_the_strict_parser_does_or_left_to_it(seeds=range(1200)):
    for seed in seeds:
        rng = random.Random(seed)
        width, mark, end = rng.randint(1, 5), rng.choice(",;"), rng.choice(["\n", "\r\n"])
        cells = rng.sample(CELLS, rng.randint(1, 6))
        text = "".join(mark.join(rng.choices(cells, k=width)) + end for _ in range(rng.randint(1, 12)))
        faults = rng.randint(0, 2)
        for _ in range(faults):
            place = rng.randrange(len(text))
            place = rng.choice([place, max(0, text.find(end, place))])
            text = text[:place] + rng.choice(DAMAGE) + text[place:]
        columns = rng.sample(range(width), rng.randint(0, width))
        block_splitter = splitter.Splitter(CsvLayout(Dialect(mark), "abcde"[:width], width, 0, 0, ""), columns)
        fast, strict = block_splitter.split_fast(text.encode()), block_splitter.split_strict(text.encode())[0]
        assert fast or faults, text
        if fast:
            assert (strict.too_long, strict.unclosed) == ([], None), text
            assert (fast.lines, fast.rest) == (strict.lines, strict.rest), text
            assert fast.cells.shape == strict.cells.shape and fast.cells.equals(strict.cells), text


def test_a_block_has_the_same_structure_in_pieces_as_in_one(monkeypatch):
    for seed in range(200):
        rng = random.Random(seed)
        text = "".join(",".join(rng.choices(CELLS, k=3)) + "\n" for _ in range(40))
        place = rng.randrange(len(text))
        block = (text[:place] + rng.choice(["", *DAMAGE]) + text[place:]).encode()
        found = []
        for stride in (8, 1 << 20):
            monkeypatch.setattr(structure, "_STRIDE", stride)
            found.append((each := structure.scan_block(block, ",")) and (each.end, each.lines, each.has_pairs))
        assert found[0] == found[1], block

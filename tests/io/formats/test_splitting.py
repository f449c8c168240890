import random

import pytest

from pipecfg.io.formats.csv import outline, splitting
from pipecfg.io.formats.csv.layout import Layout
from pipecfg.io.formats.csv.records import Dialect

CELLS = ["1", "abc", "é", "b c" * 30, '"q"', '"q,r;s"', '"q""r"', '"q\nr"', '"q,,\r\n"', '""', " ", ""]
DAMAGE = ['"', '""', '"x"', ",", ";", ",,x", ";;;x", ',"",x', ", ,x", ",,,", "\r", "\n", "\n\n", " ", '"a,"b",c"']


@pytest.fixture(autouse=True)
def every_block_is_large(monkeypatch):
    monkeypatch.setattr(splitting, "LARGE_BYTES", 0)
    monkeypatch.setattr(outline, "_STRIDE", 64)
    monkeypatch.setattr(splitting.Splitter, "_all_columns", lambda self, block: None)


def test_large_blocks_are_split_as_the_careful_parser_does_or_left_to_it(seeds=range(1200)):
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
        splitter = splitting.Splitter(Layout(Dialect(mark), "abcde"[:width], width, 0, 0, ""), columns)
        quick, careful = splitter.quickly(text.encode()), splitter.carefully(text.encode())[0]
        assert quick or faults, text
        if quick:
            assert (careful.too_long, careful.unclosed) == ([], None), text
            assert (quick.lines, quick.rest) == (careful.lines, careful.rest), text
            assert quick.cells.shape == careful.cells.shape and quick.cells.equals(careful.cells), text


def test_a_block_has_the_same_outline_in_pieces_as_in_one(monkeypatch):
    for seed in range(200):
        rng = random.Random(seed)
        text = "".join(",".join(rng.choices(CELLS, k=3)) + "\n" for _ in range(40))
        place = rng.randrange(len(text))
        block = (text[:place] + rng.choice(["", *DAMAGE]) + text[place:]).encode()
        found = []
        for stride in (8, 1 << 20):
            monkeypatch.setattr(outline, "_STRIDE", stride)
            found.append((each := outline.outline(block, ",")) and (each.end, each.lines, each.has_pairs))
        assert found[0] == found[1], block

"""The scanner must agree with the Python parser and the spellings, or give up."""

import math
import os
import platform
import random
import shutil
import struct
import subprocess
import sys
import threading
from pathlib import Path

import polars as pl
import pytest

from pipecfg import scanner
from pipecfg.errors import DataError
from pipecfg.formats.csv.parser import Dialect, count_lines, records, runs_to_end
from pipecfg.formats.inference.dates import DateTimeSpelling
from pipecfg.formats.inference.numbers import NumberSpelling, round_trips
from pipecfg.formats.inference.spellings import BooleanSpelling
from pipecfg.scanner import CellFormat, Kind, Scanner
from pipecfg.storage import files
from pipecfg.storage.files import DiskFile

IN_CI = os.environ.get("CI") == "true"
pytestmark = pytest.mark.skipif(scanner.native is None and not IN_CI, reason="the scanner is not built")

CELLS = ["1", "abc", "é", "twelve bytes", "thirteen byte", "b c" * 30, '"q"', '"q,r;s"', '"q""r"', '""""', '"q\nr"']
CELLS += ['"q,,\r\n"', '"a ""long"" one, 日本"', '""', " ", "", "\u00a0\u3000", '" \n"', "\0", "😀", "!"]
DAMAGE = ['"', '""', '"x"', ",", ";", ",,x", ";;;x", ',"",x', ", ,x", ",,,", "\r", "\n", "\n\n", " ", '"a,"b",c"']
DAMAGE += ['\\"', '"a\\""']
MOMENTS = {Kind.DATE: pl.Date(), Kind.TIMESTAMP: pl.Datetime("us"), Kind.TIMESTAMP_UTC: pl.Datetime("us", "UTC")}
SPELLINGS = {
    CellFormat(Kind.INTEGER): NumberSpelling(pl.Int64()),
    CellFormat(Kind.BOOLEAN): BooleanSpelling(),
    **{CellFormat(Kind.FLOAT, mark): NumberSpelling(pl.Float64(), mark) for mark in ".,"},
    **{
        CellFormat(kind, order[:1] or "y"): DateTimeSpelling(dtype, order)
        for kind, dtype in MOMENTS.items()
        for order in ("", "day-first", "month-first")
    },
}


def parsed(text, dialect, width):
    """Return what the Python parser makes of a block, or None if it finds a fault."""
    rows, end = [], len(text)
    for record in records(text, dialect):
        if record.unclosed is not None:
            if not runs_to_end(text, record.unclosed):
                return None
            end = record.start
            break
        if "".join(record.cells[width:]).strip():
            return None
        if "".join(record.cells).strip():
            rows.append([cell or None for cell in record.cells] + [None] * width)
    return len(text[:end].encode()), count_lines(text[:end]), rows


def assert_agrees(text, dialect, width, columns):
    """Return whether the scanner took the block."""
    found = Scanner(dialect.separator, dialect.spaced, width, columns).scan(text.encode())
    if found is None:
        return False
    used, lines, rows = parsed(text, dialect, width)
    assert (found.used, found.lines, found.rows) == (used, lines, len(rows)), text
    for (position, cell_format), column in zip(columns, found.columns, strict=True):
        cells = [row[position] for row in rows]
        if cell_format.kind == Kind.TEXT:
            assert column.to_list() == cells, text
        elif column is not None:
            values, mismatches = SPELLINGS[cell_format._replace(nulls=())].read(pl.Series(cells, dtype=pl.String))
            assert mismatches is None and column.equals(values, check_dtypes=True), text
    return True


def random_block(rng, mark, width, cells, faults):
    end = rng.choice(["\n", "\r\n"])
    text = "".join(mark.join(rng.choices(cells, k=width)) + end for _ in range(rng.randint(1, 25)))
    for _ in range(faults):
        place = rng.randrange(len(text))
        place = rng.choice([place, max(0, text.find(end, place))])
        text = text[:place] + rng.choice(DAMAGE) + text[place:]
    return text[: rng.randrange(len(text) + 1)] if faults and rng.random() < 0.3 else text


def random_value(rng, cell_format):
    """Return a cell that is of this format, or nearly."""

    def digits(most):
        return "".join(rng.choices("0123456789", k=rng.randint(1, most)))

    def part(most):
        return str(rng.randint(0, most)).zfill(rng.choice([1, 2, 2, 2]))

    if cell_format.kind == Kind.BOOLEAN:
        text = rng.choice(["true", "True", "TRUE", "false", "False", "FALSE", "tRUE", "t", "1"])
    elif cell_format.kind in (Kind.INTEGER, Kind.FLOAT):
        text = rng.choice(["", "", "-", "+"]) + rng.choice([digits(3), digits(21), "0", str(2**63 - rng.randint(0, 1))])
        if cell_format.kind == Kind.FLOAT:
            text += rng.choice(["", *(cell_format.convention + digits(most) for most in (3, 18))])
            text += rng.choice(["", "", rng.choice(["e", "E", "e-", "E+"]) + digits(3)])
    else:
        year = rng.choice(["2024", "1900", "2000", "0999", "24", digits(5), str(rng.randint(1000, 9999))])
        parts = [year, rng.choice(["02", part(13)]), rng.choice(["29", part(13), part(32)])]
        text = rng.choice("---/.").join(rng.choice([parts, parts, parts[::-1], [*parts[1:], year]]))
        if cell_format.kind != Kind.DATE:
            text += f"{rng.choice('T ')}{part(24)}:{part(60)}"
            text += rng.choice(["", f":{part(60)}", f":{part(60)}.{digits(7)}{'0' * rng.randint(0, 4)}"])
            zones = ["Z", " UTC", f"+{part(24)}", f"-{part(24)}:{part(60)}", f"+{part(24)}{part(60)}"]
            text += rng.choice(["", *zones] if cell_format.kind == Kind.TIMESTAMP_UTC else ["", "", " AM", " PM", "Z"])
    if rng.random() < 0.25:
        place = rng.randint(0, len(text))
        text = text[:place] + rng.choice(["", *" -+.,:/e0Té"]) + text[place + rng.randint(0, 1) :]
    return text


def scan_cells(cells, cell_format):
    block = "".join(f"x|{cell}\n" for cell in cells).encode()
    return Scanner("|", False, 2, [(1, cell_format)]).scan(block).columns[0]


def test_blocks_are_split_as_the_parser_does_or_left_to_it(monkeypatch):
    for seed in range(5000):
        rng = random.Random(seed)
        monkeypatch.setattr(scanner, "WINDOW_BYTES", rng.choice([64, 128, 4096]))
        width, faults, dialect = rng.randint(1, 5), rng.randint(0, 2), Dialect(rng.choice(",;\tx"), rng.random() < 0.1)
        cells = [cell for cell in rng.sample(CELLS, rng.randint(1, 6)) if dialect.separator != "x" or "x" not in cell]
        text = random_block(rng, dialect.separator, width, cells or [""], faults)
        columns = [(position, CellFormat()) for position in rng.sample(range(width), rng.randint(0, width))]
        assert assert_agrees(text, dialect, width, columns) or faults, text


@pytest.mark.parametrize("row", ['3" pipe,a"b"c', "short", "a,b,, ,", " , ", '"a""","""b"', 'a,"b"\r', "a,b"])
def test_usual_oddities_stay_in_the_scanner_at_every_place_in_a_chunk(row, monkeypatch):
    monkeypatch.setattr(scanner, "WINDOW_BYTES", 64)
    for padding in range(130):
        for ending in ("", "\n" + "y,z\n" * 50):
            text = f"{'x' * padding},1\n{row}{ending}"
            assert assert_agrees(text, Dialect(","), 2, [(0, CellFormat()), (1, CellFormat())])


@pytest.mark.parametrize(("text", "most"), [('1,"a,b",c\n', 0), ('1,"a\nb,c",d\n2,"\ne",f', 2), ('"\n,,,"', 3)])
def test_separators_are_counted_on_lines_that_begin_within_quotes(text, most):
    assert Scanner(",", False, 3, []).scan(text.encode()).wrapped_separators == most


def test_blank_is_what_python_strips():
    text = "".join(f'"{chr(code)}"\n' for code in range(0x3100) if chr(code) not in '"\r') + "\ufeff\n😀\n"
    assert assert_agrees(text, Dialect(","), 1, [(0, CellFormat())])


@pytest.mark.parametrize("cell_format", SPELLINGS, ids=lambda each: f"{each.kind.name} {each.convention}")
def test_a_cell_is_typed_as_its_spelling_does_or_left_to_it(cell_format):
    rng = random.Random(0)
    cells = [random_value(rng, cell_format) for _ in range(3000)]
    taken = [cell for cell in cells if scan_cells([cell], cell_format) is not None]
    values, mismatches = SPELLINGS[cell_format].read(pl.Series(taken))
    assert mismatches is None, pl.Series(taken).filter(mismatches)
    assert len(taken) > 100 and scan_cells(taken, cell_format).equals(values, check_dtypes=True)
    assert scan_cells([f'"{cell}"' for cell in taken], cell_format).equals(values)


def test_every_day_of_four_centuries_is_read():
    days = pl.date_range(pl.date(1800, 1, 1), pl.date(2200, 12, 31), eager=True)
    for layout, order in [("%Y-%m-%d", "y"), ("%d.%m.%Y", "d"), ("%-m/%-d/%Y", "m")]:
        assert scan_cells(days.dt.strftime(layout), CellFormat(Kind.DATE, order)).equals(days)


def test_floats_are_pythons_bit_for_bit():
    rng = random.Random(0)
    numbers = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(5000)]
    numbers += [rng.uniform(-1, 1) * 10 ** rng.randint(-14, 17) for _ in range(20_000)]
    numbers += [2.0**power * factor for power in range(-70, 70) for factor in (1, 1 - 2**-53, 1 + 2**-52)]
    numbers = [number for number in numbers if 1e-300 < abs(number) < 1e300]
    cells = [f"{number:{layout}}" for number in numbers for layout in (".3e", ".14e", ".16e", ".18e")]
    # The shortest spelling of some powers of two is not their nearest, which the scanner leaves to Python.
    cells += [repr(number) for number in numbers if math.frexp(number)[0] != 0.5]
    cells += ["-0", "-0.0", "0e+999", ".5", "1e+22", "1e+23", "12.3000000000000000"]
    found = scan_cells(cells, CellFormat(Kind.FLOAT, "."))
    assert list(map(float.hex, found)) == [float(cell).hex() for cell in cells]


def test_digits_that_a_float_would_change_are_left_to_python():
    rng = random.Random(0)
    halfway = [f"{2**52 + rng.randrange(2**52)}.5" for _ in range(200)]
    long = [str(rng.randrange(10**15, 10**18)) for _ in range(3000)]
    long = [f"{text[:place]}.{text[place:-1]}{rng.randint(1, 9)}" for text in long for place in [rng.randint(1, 14)]]
    for cell in [*halfway, *long, "9007199254740993", "1e+999", "1e-999", "4.9e-324000"]:
        found = scan_cells([cell], CellFormat(Kind.FLOAT, "."))
        assert (found is not None) == round_trips(cell), cell
        assert found is None or found.item() == float(cell)


def test_null_words_count_among_values_and_in_bare_text():
    cells = ["7", "NA", '"NA"', "", '""', "-999", " 8"]
    assert scan_cells(cells, CellFormat(Kind.INTEGER, nulls=("NA", "-999"))).to_list() == [7, *[None] * 5, 8]
    assert scan_cells(cells, CellFormat(nulls=("NA",))).to_list() == ["7", None, "NA", None, None, "-999", " 8"]
    assert scan_cells(cells, CellFormat(Kind.INTEGER)) is None


def test_utf8_is_what_python_decodes():
    rng = random.Random(0)
    edges = bytes.fromhex("00 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ec ed ee ef f0 f1 f4 f5 ff")
    for _ in range(30_000):
        odd = bytes([rng.choice(edges), *rng.choices(rng.choice([edges, edges[2:8]]), k=rng.randint(0, 3))])
        block = b"a" * rng.choice([0, 1, 2, 40, rng.randint(4094, 4100)]) + odd + rng.choice([b"", "é".encode() * 20])
        assert scanner.is_ascii(block) == block.isascii(), block
        assert scanner.is_utf8(block) == (block.decode(errors="ignore").encode() == block), block


def test_a_file_that_shrinks_under_its_readers_does_not_crash_them(tmp_path):
    path, size = tmp_path / "in.csv", 4 << 20
    path.write_bytes(content := random.Random(0).randbytes(size))
    with path.open("r+b") as file:

        def read():
            for _ in range(100):
                scanner.read_mapped(file.fileno(), size - 5, 5)

        assert scanner.read_mapped(file.fileno(), size - 5, 5) == content[5:]
        readers = [threading.Thread(target=read) for _ in range(3)]
        for reader in readers:
            reader.start()
        while any(reader.is_alive() for reader in readers):
            file.truncate(size)
            file.truncate(size // 2)
        file.truncate(size // 2)
        assert scanner.read_mapped(file.fileno(), size - 5, 5) is None


def test_a_file_that_shrinks_while_it_is_read_is_an_error(tmp_path, monkeypatch):
    (path := tmp_path / "in.csv").write_bytes(b"1,2\n" * (1 << 20))
    chunks = DiskFile("in.csv", path, keep_open=True).chunks(1 << 20)
    assert next(chunks) == b"1,2\n" * (1 << 18)
    monkeypatch.setattr(files, "read_mapped", lambda *args: path.write_bytes(b"") or scanner.read_mapped(*args))
    monkeypatch.setattr(scanner, "MIN_MAPPED_BYTES", 0)
    with pytest.raises(DataError, match=r"in\.csv has changed"):
        next(chunks)


@pytest.mark.parametrize(("setting", "words"), [("", "(compiled scanner, "), ("1", "(no compiled scanner")])
def test_the_version_says_whether_there_is_a_scanner(setting, words):
    command, environment = [sys.executable, "-m", "pipecfg", "--version"], os.environ | {"PIPECFG_NO_SCANNER": setting}
    assert words in subprocess.check_output(command, env=environment, text=True)


def write_inputs(folder, count):
    """Write inputs for driver.c, and return their paths."""
    paths = []
    for seed in range(count):
        rng = random.Random(seed)
        head = rng.randbytes(7)
        dialect, _, columns = settings_of(head)
        formats = [cell_format for _, cell_format in columns if cell_format.kind != Kind.TEXT]
        values = [random_value(rng, rng.choice(formats or list(SPELLINGS))), "NA"]
        cells = rng.choice([values, rng.sample(CELLS, 4)])
        paths.append(folder / f"seed-{seed}")
        paths[-1].write_bytes(head + random_block(rng, dialect.separator, 4, cells, rng.randint(0, 1)).encode())
    return paths


def settings_of(head):
    """Return the dialect, width and columns that driver.c takes from the first bytes of an input."""
    columns = []
    for setting in head[3:7]:
        kind = Kind(setting // 4 % 8 % len(Kind))
        conventions = ".," if kind == Kind.FLOAT else "ydm" if kind in MOMENTS else "y"
        nulls = () if kind == Kind.TEXT else ("NA",)
        columns.append((setting % 4, CellFormat(kind, conventions[setting // 32 % len(conventions)], nulls)))
    return Dialect(",;\t|"[head[0] % 4], head[1] % 8 == 7), 4 + head[2] % 2, columns


def build_driver(target, *command):
    if not shutil.which(command[0]) and not IN_CI:
        pytest.skip(f"{command[0]} is not installed")
    driver, sources = Path(__file__).with_name("driver.c"), Path(scanner.__file__).parent
    subprocess.run([*command, "-I", sources, driver, "-o", target], check=True)
    return target


@pytest.mark.slow
def test_each_processor_gives_the_same_results(tmp_path):
    paths = write_inputs(tmp_path, 3000)
    other = "x86_64" if platform.machine() in ("aarch64", "arm64") else "aarch64"
    commands = [
        [build_driver(tmp_path / "own", "cc", "-O3")],
        [build_driver(tmp_path / "plain", "cc", "-O1", "-DSCAN_PLAIN")],
        [f"qemu-{other}", build_driver(tmp_path / "other", f"{other}-linux-gnu-gcc", "-O3", "-static")],
    ]
    outputs = [subprocess.check_output([*command, *paths], text=True).splitlines() for command in commands]
    assert sorted(lines[0] for lines in outputs) == ["NEON", "SSE2", "plain C"]
    assert outputs[0][1:] == outputs[1][1:] == outputs[2][1:] and len(set(outputs[0])) > 1500


@pytest.mark.skipif("FUZZ_SECONDS" not in os.environ, reason="`make fuzz` runs it")
def test_fuzzing_finds_no_crash_and_nothing_that_python_reads_differently(tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    write_inputs(corpus, 1000)
    checks = "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"
    fuzzer = build_driver(tmp_path / "fuzzer", "clang", "-g", "-O1", "-DFUZZING", *checks)
    limits = f"-max_total_time={os.environ['FUZZ_SECONDS']}", "-max_len=600", "-use_value_profile=1"
    subprocess.run([fuzzer, corpus, *limits, "-print_final_stats=1"], cwd=tmp_path, check=True)
    for content in map(Path.read_bytes, corpus.iterdir()):
        if len(content) >= 7 and scanner.is_utf8(content[7:]):
            assert_agrees(content[7:].decode(), *settings_of(content))

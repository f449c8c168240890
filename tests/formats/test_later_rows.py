"""Rows within a table that are none of its data, in CSV files, their pieces and sheets."""

import csv
import io
import pickle

import openpyxl
import polars as pl
import pytest

from pipecfg import scanner
from pipecfg.errors import DataError

CLEAN = [("a", 1), ("b", 2), ("c", 4)]
DRESSED = [
    "k,n\na,1\nk,n\nb,2\nc,4\nk,n\n",
    "k,n\nk,n\na,1\nb,2\n\nk,n\nc,4\nTotal,7\n",
    "k,n\n,kg\na,1\nb,2\nk,n\n,kg\nc,4\n",
    "Stock\nk,n\na,1\nb,2\n\nStock\nk,n\nc,4\n",
    "Stock\nk,n\na,1\nk,n\nb,2\nc,4\n",
    "k,n\nTotal,7\na,1\nb,2\nk,n\nc,4\n\nSource: us\n",
    "k,n\na,1\n\nb,2\n\nc,4\n",
]
REFUSED = [
    ("Page 1\nk,n\na,1\nb,2\nPage 2\nk,n\nc,4\n", "6 repeats the header"),
    ("k,n\na,1\nb,2\nPage 1 of 2\nk,n\nc,4\n", "5 repeats the header"),
    ("k,n\na,1\nTotal,1\nk,n\nb,2\nc,4\n", "4 repeats the header"),
    ("k,n\na,1\nb,2\n\ntown,size\nRome,7\n", "5 looks like the header of a second table; set `skip: 4`"),
    ("k,n\na,1\nb,2\n,\nTowns\ntown,mayor\nRome,Bo\n", "6 looks like the header of a second table"),
    ("who,town\nAnn,Rome\n\nitem,n\nnail,7\n", "4 looks like the header of a second table"),
    ("k,2023,2024\na,1,2\n\ntown,2023,2024\nRome,3,4\n", "4 looks like the header of a second table"),
    ("k,n\nTotal revenue,7\ncost,3\nprofit,4\n", r'2 holds the sums.*`skip: 2` and `header: \["k", "n"\]`'),
]
ORDINARY = [
    "k,n\nTotal,9\na,1\nb,2\n",
    "k,n\nTotal assets,5\nDebts and equity,5\n",
    "firm,spills\nTotal,0\nShell,0\nBP,0\n",
    "firm,year,spills\nTotal,2020,0\nShell,2020,0\nBP,2020,0\n",
    "k,v\nk,a\nb,c\n",
    "key,en,de\nhi,Hello,Hallo\nlang,en,de\nbye,Bye,Ade\n",
    "Who,Mail,Phone\nAnn,Mail,\nBo,,Phone\nCy,Mail,Phone\n",
    "Red,Green\nRed,\n,Green\nRed,Green\nRed,\n",
    "site,lead\nA,5\nA,7\n\nB,ND\nB,2\n",
    "word\napple\nword\n",
    "k,v\na,b\n\nc,d\ne,f\n",
    "k,n\na,1\n\nb,n/a\nc,2\n",
    'k,v\na,"one\nk,v\n\nk,w\nb,1\nand, two"\n',
]


@pytest.fixture(params=["in.csv", "in.xlsx"])
def saved(request, opened):
    def save_and_open(text, **options):
        if request.param == "in.csv":
            return opened(text, **options)
        book, content = openpyxl.Workbook(), io.BytesIO()
        for row in csv.reader(io.StringIO(text)):
            book.active.append([int(cell) if cell.isdigit() else cell or None for cell in row])
        book.save(content)
        return opened(content.getvalue(), request.param, **options)

    return save_and_open


@pytest.mark.parametrize("text", DRESSED)
def test_it_reads_as_the_clean_table(saved, collect, text):
    assert collect(saved(text)).rows() == CLEAN


@pytest.mark.parametrize(("text", "says"), REFUSED)
def test_a_doubt_is_an_error_until_all_rows_are_kept(saved, collect, text, says):
    with pytest.raises(DataError, match=f"{says}.*`footer: 0`"):
        collect(saved(text))
    assert collect(saved(text, footer=0)).height > 2


@pytest.mark.parametrize("text", ORDINARY)
def test_rows_that_only_look_so_stay(saved, collect, text):
    assert collect(saved(text)).height == len(list(filter(None, csv.reader(io.StringIO(text))))) - 1


def test_either_of_two_tables_can_be_read(saved, collect):
    text = "k,n\na,1\nb,2\nc,4\n\ntown,size\nRome,7\n"
    with pytest.raises(DataError, match="`skip: 5` to read it, `footer: 2` to leave it out"):
        collect(saved(text))
    assert collect(saved(text, footer=2)).rows() == CLEAN
    assert collect(saved(text, skip=5)).rows() == [("Rome", 7)]


@pytest.mark.parametrize(
    "text",
    [
        "Page 1\nk,n\na,1\nb,2\nPage 2\nk,n\nc,4\n",
        "k,n\na,1\nTotal,1\nk,n\nb,2\nc,4\nTotal,6\n",
        "Stock of May\nNorth shop\nk,n\na,1\nTotal,1\n\nStock of June\nSouth shop\nk,n\nb,2\nc,4\nTotal,6\n",
    ],
)
def test_the_advice_makes_one_table_of_sections(saved, collect, text):
    with pytest.raises(DataError, match=r"repeats the header.*; set `odd_rows: drop`"):
        collect(saved(text))
    assert collect(saved(text, odd_rows="drop")).rows() == CLEAN


def test_a_wider_table_below_settings_is_not_taken_for_their_rows(saved, collect):
    text = "Version,3.11.19\n\nSteps\nPlate,flat\nShake,yes\nRead,600 nm\n\n,Time,A1,A2\n,0,5,6\n,15,7,8\n"
    with pytest.raises(DataError, match="8 looks like the header of a second table; set `skip: 7`"):
        collect(saved(text))
    assert collect(saved(text, skip=7))["A2"].to_list() == [6, 8]


def test_the_note_says_what_was_left_out(saved):
    note = saved("k,n\nTotal,3\na,1\nk,n\nb,2\n").note()
    assert "the repeats of the header" in note and "the total in" in note


@pytest.mark.parametrize("native", [scanner.native, None], ids=["scanner", "parser"])
@pytest.mark.parametrize(("header", "end"), [("k,n,v", "\n"), ('\ufeff"k","n","v"', "\r\n"), ("\ufeffk,n,v", "\r")])
def test_joined_files_give_the_same_for_any_columns_and_pieces(as_large, opened, monkeypatch, native, header, end):
    as_large(40)
    monkeypatch.setattr(scanner, "native", native)
    text = "".join(f"{header}\n" + f"a,{number},x\n" * 3 for number in range(8)).replace("\n", end)
    source = opened(text)
    clean = pl.DataFrame({"k": "a", "n": sorted([*range(8)] * 3), "v": "x"})
    assert source.scan_of(()).select(pl.len()).collect().item() == clean.height
    for name in clean.columns:
        pieces = pickle.loads(pickle.dumps(source.pieces([name], 50)))
        assert pl.concat(rows for piece in pieces for rows in piece()).equals(clean.select(name))


def test_a_joined_file_may_end_in_empty_cells(opened, collect):
    assert collect(opened("k,n\na,1\nb,\nk,n\nc,2\n")).rows() == [("a", 1), ("b", None), ("c", 2)]


def test_lines_below_a_repeated_header_keep_their_numbers(opened, collect):
    with pytest.raises(DataError, match="line 5: 'x'"):
        collect(opened("k,n\na,1\nk,n\nb,2\nc,x\n", types=(("n", "integer"),)))


def test_a_joined_file_among_small_ones(opened, collect, monkeypatch):
    monkeypatch.setattr("pipecfg.formats.inference.stack.SAMPLED_SHEETS", 1)
    files = {"in/1.csv": "k,n\na,1\n", "in/2.csv": "k,n\nb,2\nk,n\nc,4\n"}
    assert collect(opened(files, "in")).rows() == CLEAN
    assert collect(opened(files | {"in/2.csv": "k,n\nTotal,6\nb,2\nc,4\n"}, "in")).rows() == CLEAN

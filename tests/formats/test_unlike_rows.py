"""A row that is unlike the others is never data unasked, in CSV files of any size and in sheets."""

import csv
import io
import json
import pickle
import re

import openpyxl
import polars as pl
import pytest

from pipecfg.errors import DataError
from pipecfg.formats.csv import lookout
from pipecfg.formats.inference import unlike

PAY = "team,name,pay\n"
STAFF = [("HR", "a", 100), ("HR", "b", 110), ("IT", "c", 90), ("IT", "d", 125)]
HR, IT = "HR,a,100\nHR,b,110\n", "IT,c,90\nIT,d,125\n"
BANK = "day,text,amount\n"
BOOKED = "2024-03-20,rent,-400\n2024-03-21,pay,450\n2024-03-22,gift,55\n"
STATES = "d,51,500\nb,58,400\na,52,300\nc,60,200\ne,54,100\n"
METALS = ["Lead A", "Lead B", "Zinc A", "Zinc B"]

LEFT_OUT = [
    (f"{PAY}{HR}HR Total,,210\n{IT}IT Total,,215\nGrand Total,,425\n", "the totals in (lines|rows) 4, 7, 8"),
    (f"{PAY}{HR}HR,Subtotal,210\n{IT}IT,Subtotal,215\n", "the totals in (lines|rows) 4, 7"),
    (f"{PAY}{HR}Total HR,both,210\n{IT}Total IT,both,215\n,Total,425\n", "the totals"),
    (f"{PAY}Total,,425\n{HR}Summe HR,,210\n{IT}Summe IT,,215\n", "the totals in (lines|rows) 2, 5, 8"),
    (f"{PAY}{HR}{IT}Account Total,--,425\n\nSource: us\n", "the total in (line|row) 6 and 1 (line|row) at the end"),
    (f"team,name,pay,,\nHR,a,100,,ask Bo\nHR,b,110\n{IT}Total,,425,,checked\n,,,,by Cy\n", "the notes"),
    (f"{PAY}{HR}{IT}Total: 4,,\n", "1 (line|row) at the end"),
    (f"{PAY}{HR}{IT}1 The figures of last year were adjusted.,,\n* rounded,,\n", "2 (lines|rows) at the end"),
]
# A file, the first words of its error, and the sum of its last column when the advice has been followed.
REFUSED = [
    (f"{BANK}{BOOKED},Closing balance,1100\n", "5 has no 'day'", 105),
    (f"{BANK}{BOOKED}Period end,,7\n", "5 has text in 'day'", 105),
    (f"{BANK},Opening balance,995\n{BOOKED}", "2 has no 'day'", 105),
    (f"{BANK},Opening balance,995\n{BOOKED},Closing balance,1100\n", "2 has no 'day'", 105),
    (f"{BANK}{BOOKED}Carried over,,105\n{BOOKED}", "5 holds the sums", 210),
    (f"{BANK}{BOOKED}Device,E5,\nModel,Echo,\nSerial,X,\n", "5 has text in 'day'", 105),
    ("parcel,account,zone,kg\nP1,3,a,5\nP2,1,b,7\nP3,2,a,9\nTRAILER,3\n", "5 looks like a trailer", 21),
    (f"{PAY}{HR}HR,,210\n{IT}IT,,215\n", "4 holds the sums", 425),
    (f"{PAY}{HR}HR Total,,210\n{IT}IT Total,,215\nGrand Total,,999\n", "8 is labelled as a total", 425),
    (f"{PAY}{HR}HR Total,,200\n{IT}IT Total,,200\nGrand Total,,400\n", "4 is labelled as a total", 425),
    (f"{PAY}{HR}HR Total,x,210\n{IT}IT Total,x,300\n", "7 is labelled as a total", 425),
    (f"{PAY}{HR}{IT}Total for March,all,427\n", "6 is labelled as a total", 425),
    (f"{PAY}{HR}{IT}Total,,425\nTax,,106\n", "7 stands below the total", 425),
    (f"{PAY}{HR},,210\n{IT},,215\n,,425\n", "4 holds the sums", 425),
    (f"{PAY}{HR}HR,,210\nPR,e,5\nPR,,5\n{IT}IT,,215\n", "4 holds the sums", 430),
    (f"{PAY}PR,e,5\nPR,,5\n{HR}HR,,210\nQA,f,7\nQA,,7\n", "3 holds the sums", 222),
    ("run,n\n1,5\n2,7\n3,6\n4,6\nMean,6\nSD,1\nMin,5\nMax,7\n", "6 has text in 'run'", 24),
    (f"{PAY}{HR}{IT}Average,,106\n", "6 has no 'name'", 425),
    ("payee,n\nGrocer,20\nTotal Energies,35\nBaker,50\nTotal,155\n", "5 is labelled as a total", 105),
    ("k,a,b,c\nS1,none,low,trace\nS2,1,2,3\nS3,4,6,8\nS4,2,2,2\n", "2 has text in 'a'", 13),
    (f"{BANK}{BOOKED}2024-03-23,Total so far,105\n{BOOKED}", "5 holds the sums", 210),
    ("id,k,n\n1,a,101\n2,b,202\n3,c,303\n4,Total,607\n", "5 is labelled as a total", 606),
    ("code,k,n\n1,a,101\n2,b,202\n99,Total,607\n", "4 is labelled as a total", 303),
    ("k,a,b\nx,1,20\ny,4,30\ntown,size,age\nz,5,6\nw,7,8\n", "4 has text in 'a'", 50),
    ("k,n,rate\nAll regions,65,4\nNorth,20,3\nSouth,45,6\n", "2 holds the sums of the rows below", 9),
    ("month,n\nJan,20\nFeb,15\nMar,30\nYear,65\n", "5 holds the sums", 65),
    ("type,id,n\nD,101,10\nD,102,12\nD,103,14\nT,3,36\n", "5 holds the sums", 36),
    ("k,a,b,c\nBlank,ND,BDL,trace\nS2,1,2,3\nS3,4,6,8\nS4,2,2,2\n", "2 has text in 'a'", 13),
    (f"{BANK}Rows,Many,3\nKind,Plain,Flow\nStep,Small,2\nSince,Long,1990\n{BOOKED * 3}", "2 has text in 'day'", 315),
    ("id,town,n\n,where,how many\n1,Rome,20\n2,Oslo,30\n", None, 50),
    ("id,town,fruit,n\n,Place,Kind,\n1,Rome,fig,20\n2,Oslo,nut,30\n", "2 has no 'id'", 50),
    ("k,m,n\nSex,,\nMale,1,20\nFemale,4,30\nAge,,\nYoung,2,7\nOld,6,9\n", "2 looks like the heading", 66),
    ("k,by,n\na,x,4\nb,y,9\nc,x,3\nd,y,8\n\nNorth,,6\nWorld,,5\n", "7 stands below a blank row", 24),
]
LONE_SUMS = [
    (f"state,share,n\n{STATES}Country,55,1500\n", "7 holds the sums of other rows", 1500),
    (f"state,share,n\nCountry,55,1500\n{STATES}", "2 holds the sums of other rows", 1500),
    ("k,n\nLand,700\nEast,310\na,200\nb,110\nWest,390\nc,90\nd,125\ne,175\n", "2 holds the sums of other rows", 700),
    ("k,n\na,200\nb,110\nEast,310\nc,90\nd,125\ne,175\nWest,390\nLand,700\n", "4 holds the sums of other rows", 700),
]
DATA = [
    "k,day,n\na,2024-03-20,1\nb,TBD,5\nc,2024-03-22,9\n",
    "k,n\na,1\nb,2\nc,3\n",
    "payee,day,n\nGrocer,2024-03-20,20\nBaker,2024-03-21,4\nTotal Energies,2024-03-22,61\n",
    "id,school,n\n1,Some college,5\n2,Some college,\n3,None,7\n4,None,2\n",
    "id,note,n\n1,x,7\n2,y,9\n3,,8\n4,z,1\n",
    "site,lead,zinc\nA,5,6\nB,<0.5,<0.1\nC,7,8\n",
    "age,n\nUnder 1,4\n1,5\n2,6\n3,8\n",
    "rating,n\nGood,4\nAverage,9\nPoor,2\n",
    f"{BANK}{BOOKED}2024-03-23,TOTAL,-60\n",
    "k,note,n\na,x,5\nb,,5\nc,y,7\nd,z,2\ne,,8\n",
    "day,text,n,balance\n2024-03-20,a,50,50\n2024-03-21,b,20,70\n2024-03-22,Total Energies,50,120\n",
    f"{BANK}2024-03-20,a,200\n2024-03-21,b,405\n2024-03-22,Total Energies,600\n2024-03-23,c,3\n",
    f"{BANK}2024-03-20,a,50\n2024-03-21,TOTAL,50\n2024-03-22,c,7\n",
    "payee,qty,n\na,1,50\nb,2,20\nTotal Energies,3,30\n",
    "id,loss,paid\n1,Part,100\n2,Part,250\n3,Total loss,9000\n4,Part,30\n5,Total,7000\n",
    "age,n\n10,5\n20,6\n65 and over,7\n",
    "year,sex,n\n2020,Total,30\n2020,Men,9\n2020,Women,21\n"
    "2021,Total,30\n2021,Men,15\n2021,Women,20\n2022,Total,41\n2022,Men,1\n2022,Women,2\n2023,Total,50\n2023,Men,4\n",
    "day,text,n\n2024-03-20,card,5\n,at the baker,\n2024-03-21,card,6\n,at the grocer,\n",
    "id,n\n1,5\n2,6\n3,7\n4,8\n,9\n,10\n,11\n",
    "school,town,n\nAll Saints,,30\nHill,Rome,20\nDale,Oslo,45\n",
    "size,n\n36,5\n38,6\n40,7\n42,9\nS,4\nM,8\nL,3\n",
    "base,n\nA,20\nC,15\nG,30\nT,25\n",
    "Service, Operation, Used\nS3,Put,12\nS3,Get,17\nS3,List,5\n",
    "k,n\na,12\nb,4\nc,3\nd,2\ne,2\nf,1\n",
    "land,m,n\nAndorra,,\nBenin,1,20\nChad,,\nFiji,4,30\nMali,2,7\n",
    "who,n\nZoe,\nBo,5\nCy,\nAl,7\nDi,4\n",
    "k,n,,m\na,1,,5\nb,2,,6\n",
]  # fmt: skip


@pytest.fixture(params=["small", "large", "sheet"])
def saved(request, opened, as_large, monkeypatch):
    if request.param == "large":
        as_large(40)
        monkeypatch.setattr(lookout, "SMALL_BYTES", 0)

    def save_and_open(text, **options):
        if request.param != "sheet":
            return opened(text, **options)
        book, content = openpyxl.Workbook(), io.BytesIO()
        for row in csv.reader(io.StringIO(text)):
            book.active.append([int(cell) if re.fullmatch(r"-?\d+", cell) else cell or None for cell in row])
        book.save(content)
        return opened(content.getvalue(), "in.xlsx", **options)

    return save_and_open


def first_advice(error):
    """Return the first options that an error names."""
    found = re.search(r"; set `(\w+): (\w+)`(?: (?:and|with) `header: (.*?)`)?", str(error))
    options = {found[1]: int(found[2]) if found[2].isdigit() else found[2]}
    return options | ({"header": tuple(json.loads(found[3])) if "[" in found[3] else False} if found[3] else {})


@pytest.mark.parametrize(("text", "note"), LEFT_OUT)
def test_labelled_sums_are_left_out(saved, collect, text, note):
    source = saved(text)
    assert collect(source).rows() == STAFF
    assert re.search(note, source.note())


@pytest.mark.parametrize(("text", "says", "total"), REFUSED)
def test_the_advice_gives_the_right_table(saved, collect, text, says, total):
    options = {}
    if says:
        with pytest.raises(DataError, match=says) as caught:
            collect(saved(text))
        options = first_advice(caught.value)
        assert collect(saved(text, odd_rows="keep")).height > collect(saved(text, **options)).height
    assert collect(saved(text, **options))[:, -1].sum() == total


@pytest.mark.parametrize("saved", ["small", "sheet"], indirect=True)
@pytest.mark.parametrize(("text", "says", "total"), LONE_SUMS)
def test_many_sums_need_no_other_sign(saved, collect, text, says, total):
    with pytest.raises(DataError, match=says) as caught:
        collect(saved(text))
    assert collect(saved(text, **first_advice(caught.value)))["n"].sum() == total


@pytest.mark.parametrize("text", DATA)
def test_one_sign_is_not_enough(saved, collect, text):
    source = saved(text)
    assert (collect(source).height, source.note()) == (text.count("\n") - 1, None)


def test_subtotals_are_left_out_above_a_given_footer(saved, collect):
    text = f"{PAY}{HR}HR Total,,210\n{IT}IT Total,,215\nGrand Total,,425\n"
    assert collect(saved(text, footer=1)).rows() == STAFF
    assert collect(saved(text, footer=0)).height == 7


def test_a_sum_without_a_date_among_the_first_rows(saved, collect, monkeypatch):
    monkeypatch.setattr("pipecfg.formats.csv.sheet.SAMPLE_BYTES", 1000)
    text = f"{BANK}{BOOKED},Carried over,105\n{BOOKED}"
    with pytest.raises(DataError, match="5 holds the sums") as caught:
        collect(saved(text))
    assert collect(saved(text, **first_advice(caught.value)))["amount"].sum() == 210


def test_a_payee_is_data_among_subtotals(saved, collect):
    text = "payee,n\nGrocer,20\nBaker,31\nMay Total,51\nTotal Energies,35\nGrocer,9\nJune Total,44\n"
    assert collect(saved(text))["n"].to_list() == [20, 31, 35, 9]


def test_an_object_before_a_list_of_rows_is_no_row(opened, collect):
    text = '[{"page": 1, "total": 2}, [{"n": 5}, {"n": 7}]]'
    with pytest.raises(DataError, match='`records: "1"`'):
        collect(opened(text, "in.json"))
    assert collect(opened(text, "in.json", records="1")).rows() == [(5,), (7,)]


def test_a_sum_without_a_label_is_dropped_from_files_that_are_not_sampled(opened, collect, monkeypatch):
    monkeypatch.setattr("pipecfg.formats.inference.stack.SAMPLED_SHEETS", 1)
    files = {f"in/{number}.csv": f"state,share,n\n{STATES}Country,55,1500\n" for number in range(3)}
    assert collect(opened(files, "in", odd_rows="drop"))["n"].sum() == 4500


def test_a_report_with_one_entry_asks_for_its_rows(opened, collect):
    text = "<doc><head><id>7</id></head><report><no>1</no><entry><sum>5</sum><to>Bo</to></entry></report></doc>"
    with pytest.raises(DataError, match=r"one of doc, doc\.report, doc\.report\.entry$"):
        collect(opened(text, "in.xml"))
    assert collect(opened(text, "in.xml", records="doc.report.entry")).rows() == [(5, "Bo")]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("Číslo účtu", "cp1250"), ("Wpłata", "cp1250"), ("Jóváírás előtt átvezető", "cp1250"), ("už lėšų", "cp1257")],
)
def test_words_that_no_western_language_has_ask_for_the_encoding(opened, collect, word, encoding):
    content = f"text;n\n{word};5\n".encode(encoding)
    with pytest.raises(DataError, match="set `encoding:`"):
        collect(opened(content))
    assert collect(opened(content, encoding=encoding))["text"].item() == word


@pytest.mark.parametrize("word", ["£5", "élève où août", "São Tomé, opções", "Søren på Ærø", "perché più", "5 m³/h"])
def test_western_words_need_no_encoding(opened, collect, word):
    assert collect(opened(f"name of the thing;n\n{word};5\nplain words;7\n".encode("cp1252")))[0, 0] == word


def test_subtotals_of_subtotals(saved, collect):
    half = f"{HR}HR Total,,210\n{IT}IT Total,,215\nOffice Total,,425\n"
    assert collect(saved(f"{PAY}{half}{half}Total,,850\n")).rows() == STAFF * 2


@pytest.mark.parametrize("share", ["33%,33%,33%,100%", "0.1,0.5,0.3,0.42", "33,33,33,100"])
def test_only_the_counts_have_to_add_up(saved, collect, share):
    rows = zip(["a,10", "b,25", "c,30", "Grand Total,65"], share.split(","), strict=True)
    assert collect(saved("k,n,share\n" + "".join(f"{row},{part}\n" for row, part in rows)))["n"].sum() == 65


def test_money_among_dashes(saved, collect):
    text = 'k,units,worth\nbolts,10,$900.00\ncash,--,$100.00\nAccount Total,--,"$1,000.00"\n'
    assert collect(saved(text))["k"].to_list() == ["bolts", "cash"]


def test_labels_of_sections_leave_the_types_alone(saved, collect):
    source = saved(f"{BANK}Nothing is pending\nBooked\n{BOOKED}Older\n{BOOKED}")
    assert collect(source, lambda rows: rows.select("amount")).height == 6
    assert collect(source)["day"].dtype == pl.Date
    assert re.search("the notes in (lines|rows) 2, 3, 7", source.note())


def test_a_row_that_misfits_its_types_is_still_rejected(opened, collect):
    source = opened("id,n,m\n1,2,3\n2,x,y\n3,4,5\n4,6,7\n", types=(("n", "integer"),), rejects=True)
    assert (collect(source).height, collect(source.rejected())["n"].to_list()) == (3, ["x"])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("id,Fruit?,,Age\n,Fig,Nut,Years\n1,Fig,,young\n2,,Nut,old\n", ["id", "Fruit? Fig", "Fruit? Nut", "Age Years"]),
        ("id,Tea?,Age\n,Answer,Answer\n1,yes,young\n2,no,old\n", ["id", "Tea? Answer", "Age Answer"]),
        ("id,n\nNummer,Anzahl\n1,5\n2,7\n", ["id Nummer", "n Anzahl"]),
        (",,Lead,,Zinc,\n,,A,B,A,B\nSite,Unit,,,,\nx,g,1,2,3,4\ny,g,5,6,7,8\n", ["Site", "Unit", *METALS]),
        ("By: kim,Run: 4\n\nRaw\n\n,1,2,3\nA,5,6,7\nB,8,9,4\n", ["column_1", "1", "2", "3"]),
    ],
)
def test_names(saved, collect, text, names):
    table = collect(saved(text))
    assert (table.columns, table.height) == (names, 2)


@pytest.mark.parametrize("mark", ["\t", "   "])
def test_values_below_short_lines_have_no_header(opened, collect, mark):
    text = "Hilltop\nrun 4\n" + "1.5 2.5 3.5 4\n".replace(" ", mark) * 3
    with pytest.raises(DataError, match="line 3 looks like values") as caught:
        opened(text, "in.dat")
    assert collect(opened(text, "in.dat", **first_advice(caught.value))).shape == (3, 4)


def test_a_name_that_is_merged_into_the_first_row(opened, collect):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in (["item", "qty"], ["bolt"], ["nut", 5], ["nail", 7]):
        book.active.append(row)
    book.active.merge_cells("B1:B2")
    book.save(content)
    table = collect(opened(content.getvalue(), "in.xlsx"))
    assert table.to_dict(as_series=False) == {"item": ["bolt", "nut", "nail"], "qty": [None, 5, 7]}


def test_stray_quotes_among_words(opened, collect):
    text = 'who,town,job\nAnn,"Rome,cook\nBo,Oslo,clerk\nCy,Bern",pilot\n'
    with pytest.raises(DataError, match=r"line 2: .*line 4.*`multiline: false`"):
        collect(opened(text))
    assert collect(opened(text, multiline=False)).height == 3


@pytest.mark.parametrize("block", range(8, 40, 3))
def test_a_second_table_is_seen_wherever_a_block_ends(as_large, opened, collect, monkeypatch, block):
    as_large(block)
    monkeypatch.setattr(lookout, "SMALL_BYTES", 0)
    with pytest.raises(DataError, match="line 12 looks like the header of a second table"):
        collect(opened("k,v\n" + "a,b\n" * 9 + "\nitem,n\n" + "nail,7\n" * 9))


def groups(count):
    return PAY + "".join("HR,a,3\n" * 50 + "HR Total,,150\n" for _ in range(count))


def test_sums_that_only_show_at_the_end_of_a_large_file(as_large, opened, collect, monkeypatch):
    as_large(200)
    monkeypatch.setattr(lookout, "SMALL_BYTES", 0)
    monkeypatch.setattr(unlike, "PART_CELLS", 0)
    monkeypatch.setattr("pipecfg.formats.csv.sheet.TAIL_BYTES", 100)
    source = opened(groups(60))
    assert collect(source, lambda rows: rows.select(pl.col("pay").sum())).item() == 9000
    assert source.note() == "in.csv: left out the totals in lines 52, 103, 154 and 57 more"
    pieces = pickle.loads(pickle.dumps(source.pieces(["pay"], 500)))
    assert sum(rows["pay"].sum() for piece in pieces for rows in piece()) == 9000


def test_a_range_fails_rather_than_keep_a_subtotal(as_large, opened, monkeypatch):
    as_large(200)
    monkeypatch.setattr(lookout, "SMALL_BYTES", 0)
    monkeypatch.setattr("pipecfg.formats.csv.sheet.TAIL_BYTES", 100)
    with pytest.raises(DataError, match="a range of it"):
        [rows for piece in opened(groups(9)).pieces(["pay"], 500) for rows in piece()]
    pieces = opened(PAY + "HR,a,3\n" * 400 + "Total,,1200\n").pieces(["pay"], 500)
    assert len(pieces) > 1 and sum(rows["pay"].sum() for piece in pieces for rows in piece()) == 1200


def test_subtotals_in_one_of_many_small_files(opened, collect, monkeypatch):
    monkeypatch.setattr("pipecfg.formats.inference.stack.SAMPLED_SHEETS", 1)
    files = {"in/1.csv": PAY + HR, "in/2.csv": f"{PAY}{HR}HR Total,,210\n{IT * 4}"}
    assert collect(opened(files, "in"))["pay"].sum() == 420 + 860


def test_a_step_takes_the_option(project):
    project.write("in.csv", f"{BANK},Opening balance,995\n{BOOKED},Closing balance,1100\n")
    assert project.result("- read: {path: in.csv, odd_rows: drop}")["amount"].sum() == 105


def test_rows_that_are_odd_in_different_ways_can_be_settled_apart(project):
    rows = ["2024-03-19,fee,-5"] * 8
    lines = ["day,text,amount", ",Opening balance,995", *rows, "soon,refund,tba", *rows]
    project.write("in.csv", "\n".join(lines))
    assert "if only some are data, keep them all, and `filter` the others" in str(project.failure("- read: in.csv"))
    kept = project.result("- read: {path: in.csv, odd_rows: keep}\n- filter: text != 'Opening balance'")
    assert len(kept) == 17


def test_a_trailer_is_no_data_in_a_file_without_rows(project):
    project.write("in.csv", "parcel,account,zone,kg\nTRAILER,0\n")
    assert "line 2 looks like a trailer" in str(project.failure("- read: in.csv\n- write: out.csv"))
    assert project.json("- read: {path: in.csv, odd_rows: drop}") == []

"""The line that says what a read has left out or assumed, and the doubts between stacked files."""

import io

import pandas as pd
import polars as pl
import pytest

from pipecfg.errors import DataError


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (b"k,day\na,25.03.2024\n", None),
        (b"Sales\nk,n\n,kg\na,1\nb,2\nSum,3\n* rounded\n",
         "left out line 1 above the header and the units in line 3 and the total in line 6 and 1 line at the end"),
        (b"k,n\n\xa3,1\n", "read it as Windows-1252 (set `encoding` if its letters look wrong)"),
        (b"k,day\na,04.03.2024\n", "took the day to be before the month in 'day'"),
        (b'k,v\na,"Hi\nBye,"\n', "took lines 2 to 3 for one row, since a quote opens in one and closes in the other"),
        (b'k,v,n\na,3" pipe,1\nb,5" pipe,2\nc,"x\ny,z,w",3\n', None),
        (b'k,v,n\na,"two\nlines",2\n', None),
    ],
)  # fmt: skip
def test_the_note(opened, content, note):
    assert opened(content).note() == (note and f"in.csv: {note}")


def test_text_in_another_code_page_names_the_option(opened, collect):
    content = "Тип счета;Номер счета;Валюта\nТекущий счёт;1;рубль\n".encode("cp1251")
    with pytest.raises(DataError, match=r"set `encoding:`, such as .*windows-1251"):
        opened(content)
    assert collect(opened(content, encoding="windows-1251")).row(0) == ("Текущий счёт", 1, "рубль")


def test_a_run_says_it_once_and_not_what_the_user_has_set(project, caplog):
    project.write("bank.csv", "Account:,1234\nBalance:,10.50\n\nday,payee,amount\n2024-01-31,Ann,5\n")
    assert project.result("- read: {path: bank.csv, skip: 3}\n- read: bank.csv")["payee"].tolist() == ["Ann"]
    assert caplog.messages == ["bank.csv: left out lines 1 to 2 above the header"]


def test_check_and_history_say_it_too(project):
    project.write("sums.csv", "k,n\na,1\nTotal,1\n")
    for command in (["check"], ["run"], ["show", "last"]):
        assert "left out the total in line 3" in project.command(command[0], "- read: sums.csv", *command[1:]).output


def test_a_stray_byte_does_not_garble_utf8(opened):
    with pytest.raises(DataError, match="line 4: this is not utf-8"):
        opened("k\nJosé\nZoë\n".encode() + b"\xa35\n")


@pytest.mark.parametrize("suffix", ["csv", "ndjson", "parquet"])
def test_a_column_that_seems_renamed(opened, collect, suffix):
    files = {}
    for number, row in enumerate([{"k": "a", "old": 1}, {"k": "b", "new": 2}]):
        getattr(pl.DataFrame([row]), f"write_{suffix}")(content := io.BytesIO())
        files[f"m/{number}.{suffix}"] = content.getvalue()
    assert opened(files, "m").scan_of({"k"}).select("k").collect().height == 2
    with pytest.raises(DataError, match=r'rename: {"old": "new"}.*rename: false'):
        opened(files, "m").scan_of({"new"}).select("new").collect()
    assert collect(opened(files, "m", rename=(("old", "new"),))).rows() == [("a", 1), ("b", 2)]
    assert collect(opened(files, "m", rename=False)).rows() == [("a", 1, None), ("b", None, 2)]


@pytest.mark.parametrize(
    ("one", "other", "says"),
    [
        ("k,v\na,25/03/2024\n", "k,v\nb,03/04/2024\n", "2.csv, line 2.*dates:"),
        ("k;v\na;1,5\n", "k,v\nb,1.200\n", "decimal:"),
    ],
)
def test_one_file_is_no_evidence_for_another(opened, collect, one, other, says):
    with pytest.raises(DataError, match=says):
        collect(opened({"m/1.csv": one, "m/2.csv": other}, "m"))


def test_history_has_the_files_and_the_index_that_were_left_out(project):
    for name in ("jan.csv", "feb.csv.part", "README.md"):
        project.write(f"in/{name}", "k,n\na,1\n")
    pd.DataFrame({"n": [1, 2, 3]}, [101, 205, 207]).to_parquet(project.write("a.parquet", ""))
    steps = "- read: in\n- read: a.parquet"
    project.command("run", steps)
    shown = project.command("show", steps, "last").output
    assert "left out feb.csv.part, of no known format" in shown
    assert "a.parquet: left out pandas' index" in shown

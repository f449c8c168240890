"""What is new among files, over several runs."""

import gzip
import shutil
import zipfile
from datetime import date

import pytest
from xxhash import xxh3_128_hexdigest

from pipecfg import PipelineContext
from pipecfg.formats import new_files
from pipecfg.state.marks import increments

READ = "- read: inbox\n  incremental: files\n"
APPEND = "- write: {path: log.jsonl, mode: append, new_columns: add}\n"
LOAD = READ + APPEND


def put(project, name, content):
    content = content.encode() if isinstance(content, str) else content
    project.write(f"inbox/{name}", "").write_bytes(gzip.compress(content) if name.endswith(".gz") else content)


def loaded(project, name="n", file="log.jsonl"):
    return [row[name] for row in project.json(f"- read: {file}")]


@pytest.mark.parametrize("in_new_file", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "value"),
    [
        ('1,"1.200,50"\n2,"3,75"\n', "3,1.200\n", 1200),
        ('1,"3,75"\n', '2,"1,200"\n', 1.2),
        ("1,25/03/2024\n", "2,03/04/2024\n", date(2024, 4, 3)),
        ("1,03/25/2024\n", "2,03/04/2024\n", date(2024, 3, 4)),
        ("1,007\n", "2,1.50\n", "1.50"),
        ("1,NA\n", "2,5\n", 5),
        ('1,"3,75"\n', "2,1.25\n", 1.25),  # which shows its own
    ],
)
def test_later_rows_are_read_with_the_earlier_conventions(project, first, second, value, in_new_file):
    config = READ + "- filter: id > 0\n- store: new\n  derive: {one: 1}\n- select: id\n" + APPEND
    put(project, "a.csv", f"id,n\n{first}")
    project.result(config)
    put(project, "b.csv", "id,n\n9,\n")  # which shows nothing
    project.result(config)
    put(project, "c.csv" if in_new_file else "a.csv", f"id,n\n{first * (not in_new_file)}{second}")
    with project.context(config) as pc:
        [found] = pc.execute()["new"]["n"].tolist()
    assert (found.date() if hasattr(found, "date") else found) == value


@pytest.mark.parametrize("is_large", [False, True])
def test_a_convention_that_shows_far_down_a_file_is_kept(project, monkeypatch, is_large):
    monkeypatch.setattr(increments, "is_large", lambda *_, **__: is_large)
    config = READ + "- aggregate: {n: max(n)}\n" + APPEND
    put(project, "a.csv", "id,n\n" + "100000,1\n" * 100_000 + '1,"2,5"\n')
    project.result(config)
    put(project, "b.csv", "id,n\n1,1.200\n")
    project.result(config)
    assert loaded(project) == [2.5, 1200]


def test_money_and_json_dates_keep_their_conventions(project):
    config = READ + "- cast: {n: float}\n" + APPEND
    for name, cell in [("a", '"€1.200,50"'), ("b", "€1.200")]:
        put(project, f"{name}.csv", f"id,n\n1,{cell}\n")
        project.result(config)
    assert loaded(project) == [1200.5, 1200]
    config = "- read: days\n  incremental: files\n- derive: {n: month(on.day)}\n- write: {path: m.jsonl, mode: append}"
    for name, day in [("a", "25/03/2024"), ("b", "03/04/2024")]:
        project.write(f"days/{name}.jsonl", f'{{"at": {{"day": "{day}"}}}}\n')
        project.result(config.replace("on.", "at."))
    assert loaded(project, file="m.jsonl") == [3, 4]


def test_files_that_contradict_each_other_leave_no_convention(project):
    for name, day in [("a", "25/03/2024"), ("b", "03/26/2024")]:
        put(project, f"{name}.csv", f"n\n{day}\n")
        project.result(LOAD)
    put(project, "c.csv", "n\n03/04/2024\n")
    assert "ambiguous" in str(project.failure(LOAD))
    assert loaded(project) == ["2024-03-25", "2024-03-26"]


@pytest.mark.parametrize("head_bytes", [256 << 10, 40])
@pytest.mark.parametrize(("name", "encoding"), [("a.csv", "cp1252"), ("a.csv", "utf-16"), ("a.csv.gz", "utf-8-sig")])
def test_new_lines_keep_the_layout_and_the_encoding(project, monkeypatch, name, encoding, head_bytes):
    monkeypatch.setattr(new_files, "_HEAD_BYTES", head_bytes)
    text = "k;n\n1;Müller\n2;Köln\n3;Grüße\n4;Düren\n5;Jürgen\n"
    for added in ("", "6;Bär, a, b\n", "7;x\n8;y\n"):
        put(project, name, (text := text + added).encode(encoding))
        project.result(LOAD)
    assert loaded(project, "k") == [1, 2, 3, 4, 5, 6, 7, 8] and loaded(project)[5] == "Bär, a, b"


def test_an_error_in_new_lines_names_the_line_in_the_file(project):
    put(project, "a.csv", text := "k,n\n" + "1,2\n" * 70_000)
    project.result(LOAD)
    put(project, "a.csv", text + "1,2\n1,2,3\n1,2\n")
    assert "line 70003" in str(project.failure(LOAD))


def zipped(project, inbox):
    with zipfile.ZipFile(inbox / "a.zip", "w") as archive:
        archive.write(inbox / "x/a.csv", "a.csv")


MOVES = {
    "moved": lambda project, inbox: put(project, "done/a.csv", "n\n1\n"),
    "compressed": lambda project, inbox: put(project, "x/a.csv.gz", "n\n1\n"),
    "zipped": zipped,
}


@pytest.mark.parametrize("is_gone", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_a_file_with_the_name_and_content_of_one_that_is_gone_is_not_new(project, move, is_gone):
    put(project, "x/a.csv", "n\n1\n")
    project.result(LOAD)
    MOVES[move](project, project.folder / "inbox")
    if is_gone:
        (project.folder / "inbox/x/a.csv").unlink()
    project.result(LOAD)
    put(project, "b.csv", "n\n2\n")
    project.result(LOAD)
    project.result(LOAD)
    assert loaded(project) == ([1, 2] if is_gone else [1, 1, 2])


def test_a_file_in_a_store_may_be_moved_and_unpacked(project, s3):
    config = LOAD.replace("inbox", f"{s3.url}/inbox")
    s3.write("inbox/a.csv", "n\n1\n")
    project.result(config)
    project.result(f"- use: {{value: [{{n: 1}}]}}\n- write: {s3.url}/other/done/a.csv.gz")
    project.result(config.replace("/inbox", "/other").replace("files", "{new_source: continue}"))
    assert loaded(project) == [1]


def test_a_folder_may_be_renamed_while_a_file_grows(project):
    put(project, "may/a.csv", "n\n1\n")
    put(project, "may/b.csv.gz", "n\n2\n")
    project.result(LOAD)
    shutil.rmtree(project.folder / "inbox/may")
    put(project, "05/a.csv", "n\n1\n3\n")
    put(project, "05/b.csv", "n\n2\n")
    project.result(LOAD)
    assert loaded(project) == [1, 2, 3]


@pytest.mark.parametrize("fresh", ["", "n\n5\n"])
def test_a_log_may_be_rotated(project, fresh):
    put(project, "a.csv", "n\n1\n")
    project.result(LOAD)
    put(project, "a.csv.gz", "n\n1\n2\n")
    for text in (fresh, "n\n5\n6\n"):
        put(project, "a.csv", text)
        project.result(LOAD)
    assert sorted(loaded(project)) == [1, 2, 5, 6]


def test_the_same_file_in_another_partition_is_new(project):
    for day in (1, 2):
        shutil.rmtree(project.folder / "inbox", ignore_errors=True)
        put(project, f"day={day}/a.csv", "n\n1\n")
        project.result(LOAD)
    assert loaded(project, "day") == [1, 2]


def test_a_copy_of_the_project_knows_its_files(project, tmp_path_factory):
    put(project, "a.csv", "n\n1\n")
    config = "environment: {inbox: x}\npipeline:\n" + LOAD.replace("inbox", "${inbox}")
    project.result(config, environment={"inbox": "./inbox"})
    copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("moved") / "project")
    (copy / "inbox/a.csv").write_text("n\n1\n2\n")
    PipelineContext(copy / project.config.name, environment={"inbox": "inbox"}).execute()
    assert (copy / "log.jsonl").read_text().count("\n") == 2


def test_a_rewritten_file_is_an_error_whose_advice_works(project):
    by_file = "- read: {path: inbox, source: file}\n  incremental: files\n"
    by_file += "- write: {path: t, mode: replace_partitions, partition_by: file}\n"
    put(project, "a.csv", "n\n1\n2\n")
    put(project, "b.csv", "n\n9\n")
    project.result(LOAD)
    project.result(by_file)
    put(project, "a.csv", "n\n1\n5\n")
    error = str(project.failure(LOAD))
    assert "rewritten: append" in error and "replace_partitions" in error and loaded(project) == [1, 2, 9]
    for _ in range(2):
        project.result(LOAD.replace("files", "{rewritten: append}"))
        project.result(by_file)
    assert (loaded(project), sorted(loaded(project, file="t"))) == ([1, 2, 9, 1, 5], [1, 5, 9])


def test_a_grown_file_gives_an_append_its_lines_and_a_total_all_of_them(project):
    config = "- read: {path: inbox, source: file}\n  incremental: files\n" + APPEND
    config += "- aggregate: {by: file, n: sum(n)}\n- write: {path: sums.csv, mode: upsert, key: file}\n"
    for text in ("n\n1\n", "n\n1\n2\n", "n\n1\n2\n4\n"):
        put(project, "a.csv", text)
        project.result(config)
    assert (loaded(project), loaded(project, file="sums.csv")) == ([1, 2, 4], [7])


def test_a_mark_forgets_the_oldest_files_that_are_gone(project, monkeypatch):
    monkeypatch.setattr(new_files, "MAX_GONE_FILES", 1)
    for n in (1, 2, 3, 2, 1):
        shutil.rmtree(project.folder / "inbox", ignore_errors=True)
        put(project, f"{n}.csv", f"n\n{n}\n")
        project.result(LOAD)
    assert loaded(project) == [1, 2, 3, 1]


def test_the_files_of_a_mark_that_was_carried_over_are_known(project, monkeypatch):
    put(project, "a.csv", "n\n1\n")
    put(project, "b.csv.gz", "n\n2\n")
    stored = {f"inbox/{path.name}": path.read_bytes() for path in (project.folder / "inbox").iterdir()}
    files = {name: ["stamp", f"{xxh3_128_hexdigest(content)}:{len(content)}"] for name, content in stored.items()}
    carried, real = increments.carried_over({"files": files, "texts": []}, None), increments._fetch_files
    monkeypatch.setattr(increments, "_fetch_files", lambda *given: real(*given[:3], given[3] or carried, *given[4:]))
    put(project, "a.csv", "n\n1\n3\n")
    project.result(LOAD)
    assert loaded(project) == [3]


def test_a_mark_holds_no_secret_of_a_path(project, monkeypatch):
    monkeypatch.setenv("KEY", "tulip-4242")
    put(project, "tulip-4242/a.csv", "n\n1\n")
    for _ in range(2):
        project.result(LOAD.replace("inbox", "inbox/${secret('KEY')}"))
    kept = (path for path in project.folder.rglob("*") if path.is_file() and "history" not in path.name)
    assert loaded(project) == [1] and not any(b"tulip" in path.read_bytes() for path in kept)


@pytest.mark.parametrize("with_new_file", [False, True])
def test_a_file_that_comes_again_without_rows_is_named(project, with_new_file):
    config = "- read: {path: inbox, source: file}\n  incremental: files\n"
    config += "- write: {path: t, mode: replace_partitions, partition_by: file}\n"
    for name in "ab":
        put(project, f"{name}.csv", "id,n\n1,1\n")
    project.result(config)
    put(project, "a.csv", "id,n\n")
    if with_new_file:
        put(project, "b.csv", "id,n\n1,2\n")
        put(project, "c.csv", "id,n\n")
    output = project.command("run", config).output
    assert "inbox/a.csv has come again without rows" in output and output.count("has come again") == 1
    assert sorted(loaded(project, file="t")) == [1, 1 + with_new_file]


def test_the_new_file_that_lacks_a_declared_column_is_named(project):
    config = "- read: {path: inbox, types: {n: integer}}\n  incremental: files\n" + APPEND
    put(project, "a.csv", "id,n\n1,1\n")
    project.result(config)
    put(project, "b.csv", "<html>Bad Gateway</html>\n")
    assert "inbox/b.csv: unknown column 'n'" in str(project.failure(config))

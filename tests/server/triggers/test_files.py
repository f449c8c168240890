import sys

import pytest

from pipecfg.server.triggers.launcher import MAX_DEPTH
from pipecfg.state.history.runs import History


def watch(project, bench, glob="inbox/**/*", rest="pipeline: [use: 1]"):
    project.write("p.yaml", f"triggers: [file: '{glob}']\n{rest}")
    bench.poll(0)


def test_a_burst_in_a_new_folder_is_one_run(project, bench):
    watch(project, bench)
    for name in "cab":
        project.write(f"inbox/{name}.csv", "n")
        bench.poll(1.5)
    assert bench.started == []
    bench.run_all()
    assert bench.started == [("p", ["inbox/a.csv", "inbox/b.csv", "inbox/c.csv"])]


def test_an_old_file_counts_only_when_it_changes(project, bench):
    old = project.write("inbox/a.csv", "n")
    while project.write("tick", "1").stat().st_ctime == old.stat().st_ctime:  # files are stamped by a coarse clock
        pass
    watch(project, bench)
    bench.run_all()
    assert bench.started == []
    project.write("inbox/a.csv", "n\n1")
    bench.run_all()
    assert bench.started == [("p", ["inbox/a.csv"])]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who is writing")
def test_a_writer_may_pause_and_does_not_hold_others_up_for_ever(project, bench):
    watch(project, bench)
    project.write("inbox/quick.csv", "n")
    with open(project.folder / "inbox/slow.csv", "wb", buffering=0) as file:
        for _ in range(3):
            file.write(b"1\n")
            bench.poll(0, 10)
        assert bench.started == []
        bench.poll(60)
        bench.run_all()
        assert bench.started == [("p", ["inbox/quick.csv"])]
    bench.run_all()
    assert bench.started[1:] == [("p", ["inbox/slow.csv"])]


def test_hidden_staging_and_outside_files_never_count(project, bench, tmp_path):
    watch(project, bench)
    for name in (".a.csv", "~$a.xlsx", "a.csv.part", "a.TMP", ".pipecfg-writing-x/a.csv"):
        project.write(f"inbox/{name}", "n")
    (project.folder / "inbox/out.csv").symlink_to(project.write("../outside/a.csv", "n"))
    (project.folder / "inbox/out").symlink_to(tmp_path / "outside")
    (project.folder / "inbox/in.csv").symlink_to(project.write(".private/a.csv", "n"))
    bench.run_all()
    assert bench.started == []
    (project.folder / "inbox/a.csv.part").rename(project.folder / "inbox/a.csv")
    bench.run_all()
    assert bench.started == [("p", ["inbox/a.csv"])]


def test_files_that_keep_arriving_during_runs_are_no_cycle(project, bench):
    watch(project, bench)
    for n in range(MAX_DEPTH + 5):
        project.write(f"inbox/{n}.csv", "n")
        bench.poll()
        if bench.queue and n:
            bench.run_next()
        bench.poll()
    assert bench.started == [("p", [f"inbox/{n}.csv"]) for n in range(MAX_DEPTH + 5)]


def test_files_outlast_a_full_queue_and_a_faulty_edit(project, bench):
    watch(project, bench)
    bench.full = True
    project.write("inbox/a.csv", "n")
    bench.poll()
    project.write("p.yaml", "triggers: [")
    bench.full = False
    project.write("inbox/b.csv", "n")
    bench.poll()
    bench.poll()
    assert [run["status"] for run in History(project.folder).runs()] == ["failed"]
    assert bench.started == []
    watch(project, bench)
    bench.run_all()
    assert bench.started == [("p", ["inbox/a.csv", "inbox/b.csv"])]


def test_its_own_output_does_not_count(project, bench):
    watch(project, bench, "*.csv", "pipeline: [read: a.csv, write: a.csv, write: b.csv]")
    project.write("a.csv", "n\n1\n")
    bench.run_all()
    assert bench.started == [("p", ["a.csv"])]


def test_a_function_that_writes_cannot_run_for_ever(project, bench, caplog):
    project.write("own.py", f"def grow():\n    with open({str(project.folder / 'log.csv')!r}, 'a') as f: f.write('1')")
    watch(project, bench, "*.csv", "strategies: [own.py]\npipeline: [grow]")
    project.write("a.csv", "n")
    bench.run_all()
    bench.run_all()
    assert len(bench.started) == MAX_DEPTH + 1 and caplog.text.count("cycle") == 1


def test_a_restart_loses_no_file_and_repeats_none(project, bench):
    watch(project, bench)
    project.write("inbox/a.csv", "n")
    bench.run_all()
    project.write("inbox/b.csv", "n")
    project.write("p.yaml", project.read("p.yaml"))
    bench.restart()
    bench.run_all()
    assert bench.started == [("p", ["inbox/a.csv"]), ("p", ["inbox/b.csv"])]


def test_files_outlast_an_edit_of_their_trigger(project, bench):
    watch(project, bench)
    project.write("inbox/a.csv", "n")
    bench.run_all()
    project.write("p.yaml", "pipeline: [use: 1]")
    project.write("inbox/b.csv", "n")
    bench.poll()
    watch(project, bench, "inbox/*.csv")
    bench.run_all()
    assert bench.started == [("p", ["inbox/a.csv"]), ("p", ["inbox/b.csv"])]

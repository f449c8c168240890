import os
import stat

import pytest

WRITE = "- use: {{value: [{{n: 1}}]}}\n- write: {}"


def test_a_replaced_file_keeps_its_permissions_and_a_link_stays_a_link(project):
    real = project.write("real/r.csv", "old\n")
    real.chmod(0o640)
    (project.folder / "link.csv").symlink_to(real)
    project.result(WRITE.format("link.csv"))
    assert (project.folder / "link.csv").is_symlink() and real.read_text() == "n\n1\n"
    assert stat.S_IMODE(real.stat().st_mode) == 0o640 and os.listdir(real.parent) == ["r.csv"]


def test_a_new_file_has_the_usual_permissions(project):
    project.result(WRITE.format("a/b/r.csv"))
    assert (project.folder / "a/b/r.csv").stat().st_mode == project.config.stat().st_mode


def test_writing_onto_the_file_being_read(project):
    project.write("in.csv", "n\n1\n1\n")
    config = "- a: [{read: in.csv}]\n- b: [{use: 'context:a'}, distinct, {write: in.csv}]\n- c: [{read: in.csv}]"
    with project.context(config) as pc:
        assert [len(table) for table in pc.execute().values()] == [2, 1, 1]


@pytest.mark.parametrize(("target", "says"), [("taken.csv", "is a folder"), ("p.yaml/r.csv", "cannot write")])
def test_a_target_that_cannot_be_written(project, target, says):
    (project.folder / "taken.csv").mkdir()
    error = project.failure(WRITE.format(target))
    assert error.line == 3 and says in str(error)


def test_what_csv_cannot_hold_is_an_error(project):
    assert "cannot hold 'tags'" in str(project.failure("- use: {value: [{tags: [a]}]}\n- write: r.csv"))

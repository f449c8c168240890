import pytest


def test_every_fault_at_once_and_nothing_runs(project):
    ran = []

    def scale(*, input=None, factor: int = 1):
        ran.append(1)

    config = """
        environment: {year: 1}
        pipeline:
          - first: [scale]
          - second:
              - scael: {factor: 2}
              - scale: {facter: 2}
              - scale: {factor: many}
              - use: context:frist
              - log: ${yaer}
              - limit:
              - filter: a > > 1
        nmae: x
    """
    faults = project.faults(config, scale)
    wanted = ["'scale'?", "'factor'?", "integer", "'first'?", "'year'?", "needs the argument 'n'", "SQL", "'name'?"]
    assert [line for line, _ in faults] == list(range(5, 13)) and not ran
    assert all(word in message for word, (_, message) in zip(wanted, faults, strict=True))


@pytest.mark.parametrize("stale", [True, False])
def test_a_file_that_a_function_makes_is_not_a_fault(project, stale):
    if stale:
        project.write("made.csv", "old\n1\n")

    def download():
        project.write("made.csv", "new\n2\n")

    assert project.result("- download\n- read: made.csv\n- select: new", download)["new"].tolist() == [2]


def test_an_unused_secret_need_not_be_set(project):
    assert project.result("environment:\n  key: ${secret('PIPECFG_TEST_ABSENT')}\npipeline: [{use: 1}]") == 1


def test_a_file_whose_name_a_function_puts_together_is_not_judged_by_its_old_header(project):
    project.write("2024.csv", "old\n1\n")

    def download(*, year):
        project.write(f"{year}.csv", "new\n2\n")

    assert project.result("- download: 2024\n- read: 2024.csv\n- select: new", download)["new"].tolist() == [2]


def test_a_misspelt_file_is_a_fault_even_after_a_function(project):
    project.write("orders.csv", "n\n1\n")

    def greet():
        pass

    assert "'orders.csv'?" in project.faults("- greet\n- read: ordres.csv", greet)[0][1]

def test_another_config_as_a_step(project):
    def double(table):
        return table * 2

    project.write("sub/child.yaml", "environment: {n: 0}\npipeline:\n- filter: k > ${n}\n- double\n- write: out.csv")
    config = "- use: {value: [{k: 1}, {k: 2}]}\n- run_pipeline: {path: sub/child.yaml, environment: {n: 1}}"
    assert project.result(config, double)["k"].tolist() == [4] and project.read("sub/out.csv") == "k\n4\n"


def test_its_faults_and_columns_are_known_before_the_run(project):
    project.write("child.yaml", "pipeline:\n- use: {value: [{amount: 1}]}\n- sort: amount")
    assert "mean 'amount'" in project.faults("- run_pipeline: child.yaml\n- sort: amont")[0][1]
    project.write("child.yaml", "pipeline:\n- nwo")
    assert "child.yaml:2" in project.faults("- run_pipeline: child.yaml")[0][1]


def test_a_file_that_it_writes_can_be_read_afterwards(project):
    project.write("child.yaml", "pipeline:\n- use: {value: [{n: 1}]}\n- write: made.csv")
    assert project.json("- a: [{run_pipeline: child.yaml}]\n- b: [{read: made.csv}]", "--job", "b") == [{"n": 1}]


def test_a_cycle_is_a_fault(project):
    project.write("child.yaml", "pipeline:\n- run_pipeline: p.yaml")
    assert "p.yaml runs child.yaml runs p.yaml" in project.faults("- run_pipeline: child.yaml")[0][1]


def test_its_failure_names_its_own_line_and_can_be_forgiven(project):
    project.write("child.yaml", "pipeline:\n- now\n- fail: inner")
    assert "child.yaml:3" in str(project.failure("- run_pipeline: child.yaml"))
    assert project.result("- {run_pipeline: child.yaml, on_failure: continue}")["error"] == "inner"

import json
import random

import pytest

from pipecfg import ConfigError, PipelineContext
from pipecfg.spec import document


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(
            (text, text)
            for text in ("00420", "2024_01", "12:30", "0x1F", "0o7", "no", "NO", "on", "+49", "1.", "1.2.3")
        ),
        *(("1e999", "1e999"), ("2024-02-30", "2024-02-30"), ("2024-02-03", "2024-02-03"), ("'7'", "7")),
        *(("0", 0), ("-3", -3), ("1.10", 1.1), ("1e3", 1000.0), ("true", True), ("~", None), ("!!str 5", "5")),
    ],
)
def test_scalars_mean_what_was_typed(project, typed, meant):
    (value,) = project.result(f"- use: {{value: [{typed}]}}")
    assert (value, type(value)) == (meant, type(meant))


def test_merges_give_way_to_own_keys_and_to_earlier_sources(project):
    config = """
        environment: {a: &a {x: 1, y: 1}, b: &b {y: 2, z: 2}}
        pipeline:
          - use: {value: {x: 0, <<: [*a, *b], z: 3}}
    """
    assert project.result(config) == {"x": 0, "y": 1, "z": 3}


def test_keys_that_are_equal_as_numbers_are_still_two_keys(project):
    assert project.result("- use: {value: {1.1: a, 1.10: b, 2: c}}") == {"1.1": "a", "1.10": "b", 2: "c"}


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_json(project, indent):
    config = json.dumps({"pipeline": [{"use": {"value": ["😀 a/b", 1e-7, 1.5e300, None]}}]}, indent=indent)
    project.config.write_text(config)
    assert PipelineContext(project.config).execute()["main"] == ["😀 a/b", 1e-7, 1.5e300, None]


def test_utf_8_is_never_taken_for_another_encoding(project):
    assert project.result("- use: {value: [{k: a}]}\n- derive: {v: \"coalesce(k, '€5') || '€5'\"}")["v"][0] == "a€5"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", ["Zürich", "5 € für José", "é"])
def test_a_config_as_editors_save_it(project, encoding, newline, text):
    project.config.write_bytes(f"pipeline:\n  - use: {text}\n".replace("\n", newline).encode(encoding))
    assert PipelineContext(project.config).execute()["main"] == text


BOMB = "environment:\n  l0: &l0 [x, x, x, x]\n" + "".join(
    f"  l{n}: &l{n} [*l{n - 1}, *l{n - 1}, *l{n - 1}, *l{n - 1}]\n" for n in range(1, 30)
)
TOWER = "environment:\n  l0: &l0 [x]\n" + "".join(f"  l{n}: &l{n} [*l{n - 1}]\n" for n in range(1, 99))


@pytest.mark.parametrize(
    ("config", "line", "says"),
    [
        ("environment:\n  a: 1\n  a: 2\npipeline: [now]", 3, "'a' is repeated; it is first on line 2"),
        ("- use: !!python/name:os.system", 2, "tags are not allowed"),
        ("- use: *nowhere", 2, "nowhere"),
        ("pipeline: &loop [*loop]", 1, "loop"),
        ("pipeline: [now]\n---\npipeline: [now]", 3, "second YAML document"),
        ("- use: 'open", 2, "quote"),
        ("- use: a\x07", 2, "U+0007"),
        ("", 1, "empty"),
        ("name: x", 1, "needs a 'pipeline'"),
        ("pipeline:\n  job:\n    - now", 1, "put a dash"),
        ("pipelin: [now]", 1, "Did you mean 'pipeline'?"),
        ("- a: [now]\n- a: [now]", 3, "already a job 'a'"),
        ("- a: [now]\n- b: []", 3, "no steps"),
        ("- a: [now]\n- limit: 3", 3, "among the jobs"),
        ("- a: [7]", 2, "a step is"),
        ("- now:\n  format: '%Y'", 3, "indent"),
        ("- use: " + "[" * 5000, 2, "limit is 50 levels"),
        (BOMB, 11, "aliases are expanded"),
        (TOWER, 49, "limit is 50 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_of_shape_is_reported_once_at_its_line(project, config, line, says):
    ((found, message),) = project.faults(config)
    assert found == line and says in message


def test_a_huge_file_is_refused(project):
    project.config.write_text("#" * 2_000_001)
    with pytest.raises(ConfigError, match="limit is 2,000,000 bytes"):
        PipelineContext(project.config)


def test_a_mapping_that_holds_itself_is_refused():
    value = []
    value.append(value)
    with pytest.raises(ConfigError, match="nested too deeply"):
        PipelineContext({"pipeline": [{"use": {"value": value}}]}).check()


EVERYDAY = [
    "pipeline:\n  - a:\n      - read: in.csv  # why\n      - derive: {x: a + 1, y: 'b, c', z: [1, -2.50, \"é\"]}\n"
    "    foreach: [FR, DE]\n\n# more\nb:\n- - x\n  - context:y\n-\n  k:\n  j: ${a.b} > 2\n",
    "a: [x, {b: c}]\n",
    "a:\n  - b: c\n",
    "a: b c\nd:\n  e\n",
]


def with_lines_and_types(value):
    if isinstance(value, dict):
        return {key: (value.lines[key], with_lines_and_types(item)) for key, item in value.items()}
    if isinstance(value, list):
        return [(value.lines[place], with_lines_and_types(item)) for place, item in enumerate(value)]
    return type(value), str(value)


def test_everyday_yaml_is_read_as_the_full_parser_reads_it():
    bits = [*" \n-:,[]{}#&*!|>'\"%@`?\\()=<~.a1é\t\u2028\xa0", "", "  ", ": ", "- ", " #", "\n  ", "null", "---", "<<"]
    chance, compared = random.Random(0), 0
    for number in range(10_000):
        text = EVERYDAY[number % len(EVERYDAY)]
        for _ in range(chance.randint(1, 3) if number >= len(EVERYDAY) else 0):
            place = chance.randrange(len(text) + 1)
            text = text[:place] + chance.choice(bits) + text[place + chance.choice([0, 0, 1, 2]) :]
        try:
            value = document._EverydayYaml(text.split("\n")).root()
        except document._Unusual:
            assert number >= len(EVERYDAY)
            continue
        expected, faults = document._parse_any_yaml(document.Document("p.yaml", text.split("\n")))
        assert (with_lines_and_types(value), faults) == (with_lines_and_types(expected), []), text
        compared += 1
    assert compared > 1000

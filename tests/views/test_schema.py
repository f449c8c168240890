import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from pipecfg.bind.registry import Registry
from pipecfg.run.to_json import to_json
from pipecfg.spec.document import parse_yaml
from pipecfg.spec.load import KEYS
from pipecfg.spec.model import OPTIONS
from pipecfg.views.schema import json_schema

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads(json.dumps(json_schema(Registry())))


def errors(text):
    value = json.loads(to_json(parse_yaml(text, "p.yaml")[1]))
    config = {"pipeline": [{"job": value}]} if isinstance(value, list) else value
    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(config)]


def test_it_is_a_schema_with_every_key_and_option():
    Draft7Validator.check_schema(SCHEMA)
    assert set(SCHEMA["properties"]) == set(KEYS)
    assert set(SCHEMA["definitions"]["job"]["properties"]) == set(OPTIONS)


def test_every_example_is_accepted():
    texts = [path.read_text() for folder in ("configs", "demo") for path in (ROOT / folder).glob("*.yaml")]
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        blocks = re.findall(r"^```yaml\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
        texts += [text for text in blocks if re.search(r"^(pipeline:|- )", text, re.MULTILINE)]
    assert len(texts) > 40
    assert {text: found for text in texts if (found := errors(text))} == {}


@pytest.mark.parametrize(
    "text",
    [
        "pipeline: [read: a.csv, select: [a, 2024], distinct, mine, mine: {x: 1}, mine: [1], {distinct: ~}]",
        "[limit: '${n}', limit: {n: 'context:n'}, rename: '${names}', join: {table: 'context:a', how: '${how}'}]",
        "[read: {path: a.csv, header: no, types: '${types}', sheet: 2024, skip: ~}, derive: {input: 1, x: ~}]",
        "[{description: x, mine: 1, rejects: bad, max_rejects: 5%}, limit: {input: 'context:a', n: 1}]",
        "pipeline: [{read: [now], description: a job with a strategy's name}]",
    ],
)
def test_accepted(text):
    assert errors(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "[read: {paht: a.csv}]",
        "pipeline: [read: {paht: a.csv}]",
        "[{read: a.csv, rejcts: bad}]",
        "[{mine: 1, rejects: bad, max_rejcts: 1}]",
        "pipeline: [{job: [now], descripton: x}]",
        "pipeline: [a: [now], {b: [now], descripton: x}]",
        "{pipeline: [now], enviroment: {}}",
        "{pipeline: [now], tests: [{expect: 1, gvien: {}}]}",
        "[limit: many]",
        "[limit]",
        "[join: {table: 'context:a', how: lfet}]",
        "[check: {references: {table: 'context:a', no: id}}]",
    ],
)
def test_refused(text):
    assert errors(text)


@pytest.mark.parametrize(
    "section",
    [
        "flow: {paths: [{from: main}]}",
        "flow: {paths: [{from: main, to: main, condition: {type: sometimes}}]}",
        "flow: {paths: [{from: main, to: main, condition: {type: output_equals, field: a}}]}",
        "resources: {db: {type: database}}",
        "resources: {db: {type: database, url: x, models: {m: {n: {required: true}}}}}",
        "resources: {db: {type: queue}}",
        "finally: [{limit: many}]",
        "execution: {timeuot: 3}",
        "error_handling: {on_step_failure: ignore}",
    ],
)
def test_a_fault_in_a_section_is_refused(section):
    assert errors("pipeline: [now]") == [] and errors(f"pipeline: [now]\n{section}")

"""Each name in each example is misspelt in turn: `check` must report that line and suggest the name."""

import re
import shutil
from pathlib import Path

import pytest

from pipecfg import ConfigError, PipelineContext
from pipecfg.bind.values import as_table, is_tabular
from pipecfg.protocols import Table
from pipecfg.spec.load import KEYS

ROOT = Path(__file__).parents[2]
EXAMPLES = [path for folder in ("configs", "demo") for path in sorted((ROOT / folder).glob("*.yaml"))]
WORD = re.compile(r"\$\{[^}]*\}|'[^']*'|(?<![\w./-])[A-Za-z_]\w*(?![\w./-])")
NOT_FUNCTIONS = {"in", "filter", "over", "and", "or", "not", "cast", "decimal", "as", "using", "from", "join"}
NAMES_NEW_COLUMNS = {"derive", "aggregate"}
TAKES_NO_COLUMNS = {"read", "use", "log", "fail", "stop", "load", "save", "request", "insert", "run_pipeline"}


def known_columns(value):
    table = as_table(value) if is_tabular(value) else None
    return set(table.type_names()) if isinstance(table, Table) and not table.open else set()


def names_in(path):
    """Each as (kind, line, start, name)."""
    pc = PipelineContext(path)
    jobs, lines = pc.check().all_jobs, [re.sub(r"(^|\s)#.*", "", line) for line in pc.config.document.lines]
    stored = {name: value for job in jobs for name, value in job.stores.items()}
    for number, line in enumerate(lines, 1):
        if (key := re.match(r"\w+(?=:)", line)) and key[0] in KEYS:
            yield "key", number, 0, key[0]
    for job in jobs:
        for before, each in zip([None, *job.steps], job.steps, strict=False):
            columns = set()
            if each.strategy.traits.declared and each.spec.name not in TAKES_NO_COLUMNS and before:
                tables = [known_columns(before.output), *(known_columns(stored[name]) for name in each.results)]
                columns = set().union(*tables) if all(tables) else set()
            for number in range(each.spec.line, each.spec.last_line + 1):
                yield from names_on_line(each, number, lines[number - 1], columns, pc.config.environment)


def names_on_line(bound, number, line, columns, environment):
    step, strategy = bound.spec, bound.strategy
    named = number != step.line
    for word in WORD.finditer(line):
        name, before, after = word[0], line[: word.start()], line[word.end() :]
        is_key = after.startswith(":") and name != "context"
        if name.startswith("${"):
            for inner in re.finditer(r"(?<![\w.'])\w+", name):
                if inner[0] in environment:
                    yield "reference", number, word.start() + inner.start(), inner[0]
        elif not named and name == step.name:
            named = True
            yield "strategy", number, word.start(), name
        elif before.endswith("context:"):
            yield "reference", number, word.start(), name
        elif is_key and name in step.options:
            yield "key", number, word.start(), name
            return
        elif is_key and name in strategy.parameters and name in step.arguments:
            yield "argument", number, word.start(), name
        elif after.startswith("(") and strategy.traits.declared and name.lower() not in NOT_FUNCTIONS:
            yield "function", number, word.start(), name
        elif name in columns and not (is_key and step.name in NAMES_NEW_COLUMNS) and not is_new_name(step, before):
            yield "column", number, word.start(), name


def is_new_name(step, before):
    return bool(re.search(r"\b(table|model|title|name|value): $", before)) or (
        step.name == "rename" and before.endswith(": ")
    )


def misspelt(name):
    middle = len(name) // 2
    swapped = name[: middle - 1] + name[middle] + name[middle - 1] + name[middle + 1 :]
    return swapped if swapped != name and len(name) > 2 else name + name[-1]


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_every_misspelt_name_is_caught(example, tmp_path):
    path = Path(shutil.copytree(example.parent, tmp_path / "copy")) / example.name
    lines, names, missed = path.read_text().split("\n"), list(names_in(path)), []
    for kind, number, start, name in names:
        line = lines[number - 1]
        wrong = line[:start] + misspelt(name) + line[start + len(name) :]
        path.write_text("\n".join([*lines[: number - 1], wrong, *lines[number:]]))
        try:
            PipelineContext(path).check()
            faults = []
        except ConfigError as error:
            faults = [(fault.line, fault.message) for fault in error.faults]
        if not (len(faults) == 1 and faults[0][0] == number and f"mean '{name}'" in faults[0][1]):
            missed.append((kind, wrong, faults))
    print(f"caught {len(names) - len(missed)} of {len(names)}")
    assert names and not missed, "\n".join(map(str, missed))

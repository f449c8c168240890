import asyncio
import logging
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import polars as pl
import pytest
from pydantic import AfterValidator, Field, SecretStr, ValidationError, field_validator

from pipecfg import Step, StepOutput


class Greet(Step):
    """Greet someone."""

    name: str | None = None
    times: int = Field(1, gt=0)
    token: SecretStr = SecretStr("tulip-42")

    class Output(StepOutput):
        text: str
        seen: list[str] = Field(default_factory=list)

    def execute(self):
        self.output.seen.append("greet")
        if self.name == "typo":
            self.output.txet = self.token.get_secret_value()
        elif self.name:
            self.output.text = f"hi {self.name}" * self.times


class Shout(Greet):
    class Output(Greet.Output):
        size: Annotated[int, AfterValidator(lambda n: n * 10)]

    def execute(self):
        super().execute()
        self.output.text = self.output.text.upper()
        self.output.size = len(self.output.text)


class Later(Greet):
    async def execute(self):
        await asyncio.sleep(0)
        super().execute()
        self.output.seen.append(f"{self.context.step} {self.context.environment.get('mood')}")


def test_it_is_logged_and_validated_once_through_super_and_starts_afresh(caplog):
    step = Shout(name="al")
    first = step.execute()
    with caplog.at_level(logging.INFO, "pipecfg"):
        assert step.run() is step.output is not first
    assert dict(step.output) == {"text": "HI AL", "seen": ["greet"], "size": 50}
    assert [(each.step, each.message) for each in caplog.records] == [
        ("Shout", "Shout started"),
        ("Shout", "Shout finished"),
    ]


def test_an_async_step_runs_alone_and_in_a_pipeline(project):
    assert asyncio.run(Later(name="al").run()).seen == ["greet", "Later None"]
    result = project.result("environment: {mood: calm}\npipeline: [{use: al}, {Later: 2}]", Later)
    assert result == {"text": "hi alhi al", "seen": ["greet", "Later calm"]}


@pytest.mark.parametrize("arguments", [{"nmae": "al"}, {"times": 0}, {}, {"name": "typo"}, {"token": ["tulip-42"]}])
def test_what_is_wrong_is_a_validation_error_without_values(arguments):
    with pytest.raises(ValidationError) as caught:
        Greet(**arguments).execute()
    assert "tulip" not in str(caught.value)


def test_faults_in_a_pipeline_are_in_the_users_terms(project):
    assert project.faults("- Greet: {nmae: al, times: 0}", Greet) == [
        (2, "'Greet' has no argument 'nmae' (it takes: times, token). Did you mean 'name'?"),
        (2, "'times' must be greater than 0, not '0'"),
    ]
    error = project.failure("- Greet: {name: typo}", Greet)
    assert error.reason == "the output's 'text' was not set; the output's 'txet' is not a declared field"
    assert "tulip" not in f"{error}{error.__cause__.__cause__}"


def test_its_own_validators_run_once_and_may_take_other_values(project):
    class Split(Step):
        words: list[str]
        scale: list[Annotated[int, AfterValidator(lambda n: n * 2)]]

        class Output(StepOutput):
            both: list

        @field_validator("words", mode="before")
        @classmethod
        def split(cls, text):
            if not text:
                raise ValueError("say something")
            return text.split()

        def execute(self):
            return {"both": [*self.words, *self.scale]}

    assert project.result("- Split: {words: a b, scale: [1]}", Split) == {"both": ["a", "b", 2]}
    assert project.failure("- Split: {words: '', scale: []}", Split).reason == "'words' is not valid: say something"


@pytest.mark.parametrize(
    ("annotation", "kind"),
    [(pd.DataFrame, pd.DataFrame), (Any, pd.DataFrame), (object, pd.DataFrame), (pl.DataFrame | None, pl.DataFrame)],
)
def test_tables_come_in_and_a_lone_table_is_the_output(project, annotation, kind):
    class First(Step):
        table: annotation
        beside: Path

        class Output(StepOutput):
            table: Any

        def execute(self):
            assert isinstance(self.table, kind) and self.beside == project.folder / "a.txt"
            self.output.table = self.table.head(1)

    project.write("in.csv", "n\n1\n2\n")
    result = project.result("- read: in.csv\n- First: a.txt\n- select: n", First)
    assert result["n"].tolist() == [1]


def test_yaml_hides_secrets_and_never_takes_the_mask_for_one():
    text = Greet(name="00420", times=2, token="rose-7").to_yaml()
    assert "rose" not in text
    assert Greet.from_yaml(text, token="rose-7") == Greet(name="00420", times=2, token="rose-7")
    assert Greet.from_yaml(text).token.get_secret_value() == "tulip-42"
    assert Shout.get_description() == "Greet someone."


def test_a_module_offers_its_concrete_steps(project):
    code = "from pipecfg import Step\nclass Base(Step): ...\nclass Idle(Base):\n    def execute(self): ..."
    project.write("steps.py", f"{code}\nclass Other: ...")
    registry = project.context("strategies: [steps.py]\npipeline: [Idle]").strategies()
    assert {"Idle", "Base", "Other", "Step"} & set(registry.names()) == {"Idle"}


def test_pydantic_is_loaded_only_for_class_steps():
    code = "import sys, pipecfg; a = 'pydantic' in sys.modules; pipecfg.Step; print(a, 'pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False True\n"

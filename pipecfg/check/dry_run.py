"""One step, tried without running it: bound as the runner binds it, and called if its strategy merely plans."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pipecfg.bind.arguments import Binding, Key, bind
from pipecfg.bind.scope import Unknown
from pipecfg.bind.signature import takes_table
from pipecfg.bind.values import as_table, from_user
from pipecfg.check.dependencies import Files
from pipecfg.check.outline import JobOutline, StepOutline
from pipecfg.check.recovery import changed, with_suggestion
from pipecfg.errors import NotFound, UnknownColumn, UsageError, closest
from pipecfg.protocols import Table, UnknownUntilRun
from pipecfg.run.call import Call
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.templates import Placeholder, Reference, referent

MAX_AMENDMENTS = 20


def rehearse(call: Call, files: Files, job: JobOutline, outline: StepOutline) -> list[UsageError]:
    """Fill in the outline. After each mistake the step is amended and tried again, to find the next."""
    found: dict[str, UsageError] = {}
    blanked: set[Key] = set()
    doubtful: set[str | None] = set()  # arguments that were amended by a guess
    for _ in range(MAX_AMENDMENTS):
        attempt = _Attempt(call, blanked)
        with attempt.context.attribute_errors():
            attempt.run(files, job, outline)
        if not attempt.mistakes:
            break
        for each in attempt.mistakes:
            if each.argument in blanked - {None}:
                continue
            if each.argument not in doubtful or each.suggestion or isinstance(each, UnknownColumn):
                found.setdefault(str(each), each)
        doubtful.add((mistake := attempt.mistakes[0]).argument)
        if not outline.strategy:
            if not (name := closest(call.step.name, [mistake.suggestion or ""], least=0.75)):
                break
            call = replace(call, step=replace(call.step, name=name))
            doubtful.discard(None)
        elif mistake.suggestion and (step := with_suggestion(call.step, mistake)) != call.step:
            call = replace(call, step=step)
        elif isinstance(mistake, UnknownColumn) and (table := attempt.input_with(str(mistake.near))) is not None:
            call = replace(call, previous=table)
        elif (key := attempt.formula_at_fault(mistake)) and key not in blanked:
            blanked.add(key)
        else:
            break
    return list(found.values())


class _Attempt:
    def __init__(self, call: Call, blanked: set[Key]) -> None:
        self.call, self.context, self.blanked = call, RunningStep(call), blanked
        self.mistakes: list[UsageError] = []
        self.binding: Binding | None = None
        self.certain = True

    def run(self, files: Files, job: JobOutline, outline: StepOutline) -> None:
        step = self.call.step
        outline.output = Unknown(step)
        with self.noting():
            outline.strategy = self.call.session.registry[step.name]
        if not (strategy := outline.strategy):
            return
        self.binding = binding = bind(strategy, step, opens_job=self.call.before is None)
        self.mistakes += binding.mistakes
        if "per" in step.options and strategy.input and takes_table(strategy.input):
            self.mistakes.append(UsageError(f"'{step.name}' works on a whole table, not on each record", "per"))
        if "rejects" in step.options and "per" not in step.options and not strategy.traits.rejects:
            self.mistakes.append(
                UsageError(f"'{step.name}' has no rows to reject; read, cast, check and `per: record` have", "rejects")
            )
        if "per" in step.options or strategy.needs_spark:
            from pipecfg.check.workers import misplaced

            self.mistakes += misplaced(self.call, strategy)
        input = self.input(binding)
        outline.arguments = {name: v for key in binding.arguments for name, v in self.entry(binding, key).items()}
        if strategy.traits.passes_on:
            outline.output = input
        elif strategy.columns is not None:
            outline.output = _hidden(Unknown(step), strategy.columns)
        needed = [*([] if strategy.traits.takes_unknown else [input]), *outline.arguments.values()]
        unknown = next((each for each in needed if isinstance(each, Unknown)), None)
        if unknown and strategy.traits.plans and not strategy.traits.passes_on and not self.mistakes:
            outline.output = unknown
        with self.noting(may_appear=files.anything_may_appear):
            settled = files.visit(strategy, outline.arguments, self.context, job)
            if strategy.traits.plans and settled and not unknown and not self.mistakes:
                input = input.doubted() if isinstance(input, Table) and not self.certain else input
                outline.output = from_user(strategy.call(input, outline.arguments, self.context))

    def input(self, binding: Binding) -> object:
        if (parameter := binding.strategy.input) is None:
            return None
        value: object = self.unknown_behind(binding.input)
        with self.noting():
            value = binding.input_value(self.call.previous, self.call.scope)
        if isinstance(value, Unknown):
            return _hidden(value) if takes_table(parameter) else value
        if "per" in self.call.step.options or (isinstance(value, Table) and not binding.strategy.standard):
            return value  # the run converts it, or takes it apart
        with self.noting():
            return binding.prepared_input(value, self.context)
        return _hidden(Unknown()) if takes_table(parameter) else Unknown()

    def entry(self, binding: Binding, key: Key) -> dict[str, object]:
        """A formula or a table that is not known yet gets a stand-in, so that the other columns can be followed."""
        parameter, value = binding.parameter(key), binding.arguments[key]
        if key in self.blanked:
            value = "null"
        elif binding.takes_sql(key) and key is not None:
            value = changed(value, self.null_if_unknown)
        elif takes_table(parameter):
            value = changed(value, self.hidden_if_unknown)
        with self.noting():
            return replace(binding, arguments={key: value}).prepared_entry(key, self.call.scope, self.context)
        return {str(key): self.unknown_behind(value)}

    def null_if_unknown(self, value: object) -> object:
        if isinstance(value, Placeholder) and not self.is_known(value):
            self.certain = False
            return value.with_nulls()
        return value

    def hidden_if_unknown(self, value: object) -> object:
        if isinstance(value, Reference) and not self.is_known(value):
            return _hidden(self.unknown_behind(value))
        return value

    def is_known(self, placeholder: Placeholder) -> bool:
        try:
            placeholder.sql(self.call.scope)
        except UnknownUntilRun:
            return False
        except Exception:  # it is met again when the argument is prepared
            pass
        return True

    def unknown_behind(self, value: object) -> Unknown:
        """Which remembers the step that hides it, if it is a stored result."""
        results = self.call.session.results
        if isinstance(value, Reference) and value.references and value.path.partition(".")[0] in results:
            result = results[referent(value.path, results)]
            return result if isinstance(result, Unknown) else Unknown(self.call.step)
        return Unknown(self.call.step)

    def input_with(self, column: str) -> Table | None:
        previous = self.call.previous
        if self.binding is None or self.binding.input is not None or isinstance(previous, Unknown):
            return None
        table = as_table(previous)
        return None if column in table.type_names() else table.assuming(column)

    def formula_at_fault(self, mistake: UsageError) -> Key:
        formulas = [key for key in self.binding.arguments if self.binding.takes_sql(key)] if self.binding else []
        return mistake.argument if mistake.argument in formulas else formulas[0] if len(formulas) == 1 else None

    def misspelt_parameter(self, mistake: UsageError) -> UsageError | None:
        """Where any name may be a key, as in `aggregate`, a misspelt `by` shows only as a senseless column."""
        name, binding = mistake.argument, self.binding
        if not (name and binding) or name in binding.strategy.parameters:
            return None
        unset = binding.strategy.parameters.keys() - binding.arguments.keys()
        if not closest(name, unset, least=0.75):
            return None
        better = UsageError(f"'{name}' makes no sense as a new column", name, unset)
        better.argument = name
        return better

    @contextmanager
    def noting(self, *, may_appear: bool = False) -> Iterator[None]:
        try:
            yield
        except UsageError as mistake:
            if not (may_appear and isinstance(mistake, NotFound) and not _is_typo(mistake)):
                self.mistakes.append(self.misspelt_parameter(mistake) or mistake)
        except Exception:  # not known yet; or bad data, which fails the run at its step, where its options apply
            pass


def _is_typo(mistake: UsageError) -> bool:
    """Not if only digits differ, as in the names of dated files."""
    typed, meant = (re.sub(r"\d", "", name or "") for name in (mistake.near, mistake.suggestion))
    return bool(mistake.suggestion) and closest(typed, [meant], least=0.9) is not None


def _hidden(unknown: Unknown, columns: Any = None) -> Table:
    from pipecfg.tables.hidden import hidden_table

    return hidden_table(unknown.step, columns)

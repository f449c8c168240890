"""Says what a mark is for, so that it is found again after a rename, an edit or a move of the project."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product, starmap

from pipecfg.bind.pipeline import BoundStep
from pipecfg.bind.scope import Names, Unknown
from pipecfg.errors import UsageError
from pipecfg.protocols import UnknownUntilRun
from pipecfg.run.loops import Item, Items
from pipecfg.run.state import Run, RunningStep, StepCall
from pipecfg.security.redaction import MASK, without_credential_entries, without_url_passwords
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import Placeholder, ResourceReference, Scope, Template, placeholders, resolve
from pipecfg.state.journal.definitions import digest, password_places, spell
from pipecfg.state.marks.routes import Routes, effects_in, is_by_files, is_execute, is_standard, steps_of
from pipecfg.state.marks.store import Owner
from pipecfg.storage.locations import Location
from pipecfg.text import truncate

# The arguments of `read` and `request` that say how to fetch rows, and not which.
_HOW = ("storage", "timeout", "max_pages", "next")
_KEEP_ROWS = ("use", "select", "drop", "rename", "derive", "cast", "sort")
_OPPOSITES = ({ast.Eq, ast.NotEq}, {ast.Lt, ast.GtE}, {ast.Gt, ast.LtE}, {ast.In, ast.NotIn})
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?")
_PAGE_SIZE = re.compile(r"(?i)limit|\$top|per.?page|page.?size.?|max.?results")
_CONDITION = re.compile(r"(?is)\b(where|having|qualify)\b(?!.*\bselect\b)")  # matches a query up to within one


class Identities:
    """Gives the owner of the mark that each target of a pipeline has for each source."""

    def __init__(self, run: Run, routes: Routes) -> None:
        self._run, self._routes = run, routes
        self.folder = os.path.realpath(run.config.folder)
        self._timeless, self._public = run.environment.timeless(), run.environment.timeless(without_secrets=True)
        self._keys: dict[int, tuple[Sequence[object], list[str]]] = {}  # by the id of a loop's list
        self.rivals, self._unplaced = cache(self._find_rivals), cache(self._owner_of_any_item)
        self.alternatives = cache(self._find_alternatives)
        self._conditions, self.arguments = cache(self._find_conditions), cache(self._find_arguments)

    def owner(self, source: BoundStep, items: Items, target: BoundStep | None, more: Items) -> Owner:
        """`items` are the source's, and `more` those of the target's own loops. None stands for the run's result."""
        owner, place = self._with_source(self._unplaced(source, target), source, items), (source, target)
        twins = [
            rival
            for rival in self.rivals(target)
            if (self._unplaced(*rival).job, self._unplaced(*rival).place) == (owner.job, self._unplaced(*place).place)
        ]
        owner.settings.update(self._conditions(source, target) if target else {})
        owner.settings.update(self.arguments(target) if target else {})
        if target and target in self._routes.wholes:  # which may hold a trial's targets, and only this shows it
            owner.settings["targets"] = digest(repr(sorted(self._places_within(target))))
        return replace(
            owner,
            items=[self.key_of(item) for item in (*items, *more)],
            ordinal=twins.index(place) if place in twins else 0,
            part=digest(repr(list(self._quoted_names(target)))) if target and is_execute(target) else "",
        )

    def rival_owners(self, source: BoundStep, target: BoundStep | None) -> Iterator[tuple[Owner, bool]]:
        """Yield the owners of the other marks that this pipeline may have at a target, and whether each is a loop's."""
        for rival, writer in self.rivals(target):
            if (rival, writer) != (source, target):
                loops = (rival.options.keys() | self._routes.job_of(rival).options.keys()) & {"foreach", "per"}
                yield self.owner(rival, (), writer, ()), bool(loops)

    def _find_rivals(self, target: BoundStep | None) -> list[tuple[BoundStep, BoundStep | None]]:
        """Return each source with each of its targets that may keep its marks where this one does."""
        sources = self._routes.pipeline.incremental_steps
        if target is None:
            return [(source, None) for source in sources]
        places = self.locations(target, ())
        return [
            (source, other)
            for source in sources
            for other in self._routes.targets_of(source)
            if kind_of(other) == kind_of(target)
            and (not places or any(place.overlaps(theirs) for place in places for theirs in self.locations(other, ())))
        ]

    def _find_alternatives(self, source: BoundStep, target: BoundStep) -> list[tuple[BoundStep, BoundStep]]:
        """Return each source and target that gives this target's place the same rows, under another condition.

        Rows with other columns or values are the same rows only if no run can write both.
        """
        routes = self._routes

        def rows(source: BoundStep, target: BoundStep, ignored: Sequence[str]) -> object:
            steps = [step for step in routes.sources if step in routes.leads[target] and not _only_hands_on(step)]
            steps += [target] if is_execute(target) else []
            choosers = (step for step in steps if "rejects" in step.options or step.spec.name not in ignored)
            places = {place for place in target.touched if place.writes}
            return list(map(_spell_step, choosers)), spell(source.options["incremental"]), places

        def is_alternative(rival: BoundStep, other: BoundStep) -> bool:
            ours, theirs = routes.conditions(target), routes.conditions(other)
            are_opposite = any(starmap(_are_opposite, product(ours, theirs)))
            is_either = are_opposite or routes.are_on_different_branches(target, other)
            ignored = _KEEP_ROWS if is_either else ("use",)
            differs = is_either or not (ours <= theirs or theirs <= ours)
            return differs and rows(rival, other, ignored) == rows(source, target, ignored)

        return [(rival, other) for rival, other in self.rivals(target) if other and is_alternative(rival, other)]

    def _owner_of_any_item(self, source: BoundStep, target: BoundStep | None) -> Owner:
        leads = self._routes.leads[target] if target else set()
        steps = [source, *(step for step in self._routes.sources if step in leads and not _only_hands_on(step))]
        steps += steps_of(target) if target and kind_of(target) != "write" else ()
        owner = Owner("", "", "", {}, [], self.folder, self._run.config.key, (target or source).spec.job, 0, "", "")
        return self._with_source(replace(owner, steps=digest(repr(list(map(_spell_step, steps))))), source, ())

    def _with_source(self, owner: Owner, source: BoundStep, items: Items) -> Owner:
        locations = self.locations(source, items)
        if not any(location.kind == "database" for location in locations):  # whose identity holds no password
            locations = self.locations(source, items, without_secrets=True)
        incremental = source.options["incremental"]
        with suppress(UsageError, UnknownUntilRun):
            incremental = resolve(incremental, self.scope(items))
        places = [_source_place(location, is_by_files(incremental)) for location in locations] or [source.spec.name]
        name = ", ".join(map(self.label, locations)) or source.spec.name
        name += "".join(f" for {self.shown(item)}" for item in items)
        return replace(
            owner,
            source=name,
            place=digest(
                repr([os.path.relpath(place, self.folder) if os.path.isabs(place) else place for place in places])
            ),
            absolute_place=digest(repr(places)),
            settings={digest(expression): digest(text) for expression, text in self.settings(source, items)},
        )

    def scope(self, items: Items, *, without_secrets: bool = False) -> Names:
        """Return the names of a step, of which those that differ from run to run are unknown."""
        environment, item = self._public if without_secrets else self._timeless, items[-1].value if items else Unknown()
        return environment.scope({}, self._run.resources, item=item, mark=Unknown(), previous=Unknown())

    def locations(self, step: BoundStep, items: Items, *, without_secrets: bool = False) -> list[Location]:
        """Return the step's locations, with a * for each part that differs from run to run."""
        if not step.binding:
            return []
        scope = self.scope(items, without_secrets=without_secrets)
        return step.binding.foresee_locations(scope, RunningStep(StepCall(self._run, step, None)))

    def label(self, location: Location) -> str:
        """Return a location's name for people."""
        place = location.identity.removeprefix(f"{self.folder}/").removeprefix("database:")
        if location.kind == "database":
            place += f": {location.table or ('statements' if location.writes else 'a query')}"
        return self._run.environment.secrets.mask(place)

    def settings(self, source: BoundStep, items: Items) -> Iterator[tuple[str, str]]:
        """Yield each expression that chooses the source's rows besides its locations, with its value.

        Secrets and the passwords of URLs may be renewed, and the values that differ from run to run cannot be told.
        """
        assert source.binding
        scope, locations = self.scope(items, without_secrets=True), source.strategy.locations
        arguments = {None: source.binding.input, **source.binding.arguments}
        for name in [*(access.table for access in locations.values()), *_HOW] if locations else ():
            arguments.pop(name or "", None)
        if locations and isinstance(params := arguments.get("params"), dict):
            arguments["params"] = {key: value for key, value in params.items() if not _PAGE_SIZE.fullmatch(str(key))}
        for argument, value in arguments.items():
            for expression, before, text in (found for part in placeholders(value) for found in _values(part, scope)):
                if argument in locations and "?" not in before:  # a location's identity has all but a URL's query
                    if "://" in text and "?" in text:
                        yield expression, text.partition("?")[2]
                elif text != MASK:
                    yield expression, text

    def _find_conditions(self, source: BoundStep, target: BoundStep) -> dict[str, str]:
        """Return, as digests, the settings by which a `filter` or a query chooses which new rows reach a target."""
        scope, found = self.scope((), without_secrets=True), {}
        for step in self._routes.leads[target]:
            is_filter = is_standard(step, "filter")
            if step.binding and source in self._routes.batches[step] and (is_filter or is_standard(step, "sql")):
                values = (
                    value for part in placeholders(dict(step.binding.arguments)) for value in _values(part, scope)
                )
                for expression, before, text in values:
                    if text != MASK and (is_filter or _CONDITION.search(before)):
                        found[digest(expression)] = digest(text)
        return dict(sorted(found.items()))

    def _find_arguments(self, target: BoundStep) -> dict[str, str]:
        """Return, as digests, the settings that a function gets, by which it may choose where the rows go."""
        if not target.binding or target.strategy.traits.declared:
            return {}
        given, resources = list(placeholders(dict(target.binding.arguments))), self._run.config.resources
        used = [
            resources[part.path] for part in given if isinstance(part, ResourceReference) and part.path in resources
        ]
        given += (part for resource in used for part in resource.placeholders())
        scope = self.scope((), without_secrets=True)
        return {
            digest(f"argument {expression}"): digest(text)
            for expression, _, text in sorted(value for part in given for value in _values(part, scope))
            if text != MASK and not _DATE.fullmatch(text)
        }

    def _quoted_names(self, execute: BoundStep) -> Iterator[str]:
        assert execute.binding
        for placeholder in placeholders(execute.binding.arguments.get("sql")):
            values = _values(placeholder, self.scope((), without_secrets=True))
            yield from (text for _, before, text in values if before.count('"') % 2)

    def _places_within(self, whole: BoundStep) -> Iterator[str]:
        for effect in effects_in(whole):
            if effect in steps_of(whole):
                yield from (self.label(location).casefold() for location in self.locations(effect, ()))
            else:  # a nested config's files may be named by the date
                yield from (self.label(place).casefold() for place in effect.locations if place.kind == "database")

    def key_of(self, item: Item) -> str:
        """Return a digest of a loop's item. Items that differ only in a secret are told apart by their order."""
        return digest(self._masked(item.value)) if item.among is None else self.keys_of(item.among)[item.place]

    def keys_of(self, values: Sequence[object]) -> list[str]:
        if id(values) not in self._keys:
            alike: dict[str, list[str]] = {}
            keys = []
            for value in values:
                texts = alike.setdefault(masked := self._masked(value), [])
                texts += [] if as_text(value) in texts else [as_text(value)]
                keys.append(digest(masked + "'" * texts.index(as_text(value))))
            self._keys[id(values)] = values, keys
        return self._keys[id(values)][1]

    def _masked(self, value: object) -> str:
        return self._run.environment.secrets.mask_parts(without_url_passwords(as_text(value)))

    def shown(self, item: Item) -> str:
        return truncate(without_credential_entries(self._run.environment.secrets.mask(as_text(item.value))), 60)


def kind_of(target: BoundStep) -> str:
    """Return `write` for each step that writes rows, so that one may take another's place, and else a step's name."""
    if not target.binding:
        return "job"
    return "write" if target.strategy.writes and not is_execute(target) else target.spec.name


def likeness(owner: Owner, other: Owner) -> int:
    """Return how well two owners agree on the writing step: by its name (1), by the steps before it (2), or both."""
    is_named_alike = (owner.config, owner.job, owner.ordinal) == (other.config, other.job, other.ordinal)
    return is_named_alike + 2 * (owner.steps == other.steps)


def is_same_place(owner: Owner, other: Owner, *, is_shared: bool) -> bool:
    """Return whether two owners read the same place. Other projects may keep marks where `is_shared` is true."""
    if owner.absolute_place == other.absolute_place:
        return True
    return owner.place == other.place and not (is_shared and is_other_project(owner, other))


def is_other_project(owner: Owner, other: Owner) -> bool:
    """Return whether the other is of a folder that is still there, so that this project cannot have moved from it."""
    return other.folder != owner.folder and os.path.isdir(other.folder)


def is_orphan(owner: Owner, other: Owner) -> bool:
    """Return whether the other is of this config, or of one that is gone from this project."""
    is_gone = not os.path.exists(os.path.join(owner.folder, other.config)) and other.config[0] != "<"
    return (other.config == owner.config or is_gone) and not is_other_project(owner, other)


def has_same_settings(owner: Owner, other: Owner) -> bool:
    """Return whether no setting has another value. One that only either has has come or gone by an edit."""
    return all(other.settings.get(expression, value) == value for expression, value in owner.settings.items())


def _source_place(location: Location, by_files: bool) -> str:
    """Return the same text for each way to spell a source. A mark names its files, so their folder will do."""
    place = location.identity
    if location.kind == "database":
        return f"{place}: {re.sub(r'^(main|public)[.]', '', (location.table or '').casefold())}"
    start, *pattern = re.split(r"[*?\[]", place)
    return start.rpartition("/")[0] if by_files and pattern else place


def _only_hands_on(step: BoundStep) -> bool:
    return step.strategy.traits.passes_on and "rejects" not in step.options


def _are_opposite(one: str, other: str) -> bool:
    """Return whether the form of two conditions shows that they are never both true.

    >>> _are_opposite("a.b", "not (a.b)"), _are_opposite("n < 5", "n >= 5"), _are_opposite("n == 1", "n == 2")
    (True, True, True)
    >>> _are_opposite("a", "b"), _are_opposite("n < 5", "n >= 4"), _are_opposite("n == a", "n == b")
    (False, False, False)
    """
    try:
        trees = [ast.parse(text, mode="eval").body for text in (one, other)]
    except (SyntaxError, ValueError):
        return False
    match trees:
        case [ast.UnaryOp(ast.Not(), denied), plain] | [plain, ast.UnaryOp(ast.Not(), denied)]:
            return ast.dump(denied) == ast.dump(plain)
        case [ast.Compare(left, [test], [value]), ast.Compare(other_left, [other_test], [other_value])]:
            tests = {type(test), type(other_test)}
            if isinstance(value, ast.Constant) and isinstance(other_value, ast.Constant) and tests == {ast.Eq}:
                return ast.dump(left) == ast.dump(other_left) and value.value != other_value.value
            is_alike = (ast.dump(left), ast.dump(value)) == (ast.dump(other_left), ast.dump(other_value))
            return is_alike and tests in _OPPOSITES
    return False


def _spell_step(step: BoundStep) -> str:
    """Return a step's text without the names of results, which change when a job is renamed."""
    text = spell([step.spec.shorthand, dict(step.spec.arguments)])
    for name in sorted(step.results):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "", text)
    return f"{step.spec.name} {text}"


def _values(placeholder: Placeholder, scope: Scope) -> Iterator[tuple[str, str, str]]:
    """Yield each expression that is known and is no URL's password, with the text before it and its value."""
    if not isinstance(placeholder, Template):
        with suppress(UsageError, UnknownUntilRun):
            if placeholder.references:
                yield spell(placeholder), "", without_url_passwords(as_text(placeholder.value(scope)))
        return
    before, passwords = "", password_places(placeholder)
    for index, expression in enumerate(placeholder.expressions):
        before += placeholder.pieces[index]
        with suppress(UsageError, UnknownUntilRun):
            text = without_url_passwords(as_text(expression(scope)))
            if index not in passwords:
                yield expression.text.strip(), before, text
                before += text

"""A random life of a load, and a plain model of what its targets should hold."""

import json
import random
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import count

from pipecfg import PipelineContext
from pipecfg.errors import PipelineError
from tests.databases.lives import stops
from tests.databases.lives.places import TABLES, Files, Row, Source, Table


class Crash(BaseException):
    pass


class NotNow(Exception):
    """An event cannot happen at this point of a life."""


@dataclass
class Target:
    """The model of a target: a load gives it what it has not had."""

    place: Files | Table
    rows: list[Row] = field(default_factory=list)
    had: set = field(default_factory=set)  # versions of the source's rows
    exists: bool = False
    respelt: bool = False
    changes: set = field(default_factory=set)  # to the pipeline since its last load: "name", "steps"

    def after(self, lacking):
        """Return its rows once it has had these."""
        replaced = {row.id for row in lacking} if self.place.mode == "upsert" else ()
        return sorted([row for row in self.rows if row.id not in replaced] + [Row(*row[:3]) for row in lacking])


class Life:
    def __init__(self, world, seed, source, kinds, kills=0.0):
        """The first target is of the first of the `kinds`. `kills` is the share of crashes that are a real kill."""
        self.world, self.chance, self.kinds, self.kills = world, random.Random(seed), kinds, kills
        chance, self.story = self.chance, []
        self.source, self.rows, self.ids = Source(world, source), {}, count(10, 3)
        self.now = datetime(2024, 3, 1)
        self.column = {"files": None, "csv": "id", "api": "at"}.get(source, chance.choice(["id", "at"]))
        self.modes = chance.choice([["append"], ["upsert"], ["append", "upsert"]])
        self.has_loop, self.has_guards = chance.random() < 0.35, chance.random() < 0.6
        self.items = ["a", "b"] if self.has_loop else ["a"]
        self.config, self.job, self.edits, self.new_source = "p.yaml", "load", 0, None
        self.targets, self.others = [], []  # the others have the same names, in another schema or folder
        self.calls = 0  # at which a whole run can be stopped
        if world.postgres:
            world.sql("postgres", f"create schema {world.name}", f"create schema {world.name}_trial")
        for kind in (kinds[0], chance.choice(kinds))[: chance.choice([1, 2, 2])]:
            self._add_target(kind)
        for item in self.items:
            self._add_rows(item)

    def play(self, days):
        """Each day has some events, and ends with a run that succeeds."""
        events = [name for name in dir(self) if name.startswith("event_")] + ["event_crash"] * 3
        try:
            if self.chance.random() < 0.8:
                self.load()
            for _ in range(days):
                for _ in range(self.chance.choice([2, 2, 3])):
                    if self.chance.random() < 0.5:
                        self._happens("event_new_rows")
                    while not self._happens(self.chance.choice(events)):
                        pass
                self.load()
        except BaseException as error:
            error.add_note(f"{self.world.name}: {', '.join(self.story)}\n{json.dumps(self._pipeline())}")
            raise

    def _happens(self, event):
        self.story.append(event.removeprefix("event_"))
        try:
            getattr(self, event)()
        except NotNow:
            self.story.pop()
            return False
        return True

    # The pipeline, and its runs.

    def _pipeline(self):
        kind, item = self.source.kind, "${item}" if self.has_loop else "a"
        settings = {"column": self.column} if self.column else {}
        settings |= {"csv": {"overlap": 1000}, "api": {"overlap": "1 hour", "start": "2024-01-01"}}.get(kind, {})
        settings |= {"new_source": self.new_source} if self.new_source else {}
        steps = [self.source.step(item) | {"incremental": settings or "files"}, {"check": "n >= 0"}]
        steps += [{"filter": f"id > -{self.edits}"}] * bool(self.edits) + [{"select": ["id", "n", "item"]}]
        for number, target in enumerate(self.targets):
            if self.has_guards:
                steps.append({"stop": {}, "when": f"stops_at == {number}"})
            steps.append(self._write(target) | ({"when": f"skips != {number}"} if self.has_guards else {}))
        job = {self.job: steps} | ({"foreach": self.items} if self.has_loop else {})
        return {"environment": {"skips": -1, "stops_at": -1}, "pipeline": [job]}

    def _write(self, target):
        mode = target.place.mode
        key = {"key": "id"} if mode == "upsert" else {}
        return {"write": target.place.arguments(target.respelt) | {"mode": mode} | key}

    def _prepare(self):
        for item in self.items:
            self.source.show(item, self._rows_of(item))
        self.world.write(self.config, json.dumps(self._pipeline()))
        return self.world.folder / self.config

    def _run(self, nth=0, stop=None, **environment):
        with PipelineContext(self._prepare(), environment=environment) as pc:
            if nth or not self.calls:
                with stops.stopping(nth, stop) as calls:
                    pc.execute()
                self.calls = self.calls or len(calls)
            else:
                pc.execute()

    def _failure(self):
        try:
            self._run()
        except PipelineError as error:
            return str(error)
        raise AssertionError("the run should have failed")

    def load(self, skips=-1):
        self.story.append("load")
        self._run(skips=skips)
        for number, target in enumerate(self.targets):
            self._compare(target, may_lack=number == skips, may_have=number != skips)
            if number != skips:
                target.changes.clear()

    def _compare(self, target, *, may_lack=True, may_have=True):
        """Assert that the target has all of each item's new rows or none, and bring its model up to date."""
        found = target.place.rows()
        target.exists, found = found is not None, found or []
        for item in self.items:
            lacking = [row for row in self._rows_of(item) if self._version(row, target) not in target.had]
            wanted = [row for row in target.after(lacking) if row.item == item]
            if may_have and (not may_lack or wanted == [row for row in found if row.item == item]):
                target.rows = target.after(lacking)
                target.had |= {self._version(row, target) for row in lacking}
        ids = [[row.id for row in rows] for rows in (found, target.rows)]
        assert found == target.rows, f"{target.place.kind} {target.place.name} has {ids[0]}, and should have {ids[1]}"

    def _version(self, row, target):
        """An append takes each row once. An upsert takes it again when it has changed, or its file has."""
        if target.place.mode == "append":
            return row.id
        return (row, tuple(other for other in self.rows.values() if other.file == row.file)) if not self.column else row

    def _rows_of(self, item):
        return [row for row in self.rows.values() if row.item == item]

    # What happens to a run.

    def event_crash(self):
        """It ends anywhere: by an error, by Ctrl-C, or by `kill -9`, which leaves the disk as it is at that moment."""
        nth, folder = self.chance.randint(1, self.calls or 60), self.world.folder
        how = self.chance.choice(["kill", "kill", "kill", "error", "interrupt"])
        self.story.append(f"{how} at {nth}")
        if how == "kill" and self.chance.random() < self.kills:
            done = subprocess.run([sys.executable, stops.__file__, self._prepare(), str(nth)], capture_output=True)
            assert done.returncode in (0, -signal.SIGKILL), done.stderr.decode()
        else:
            frozen, has_stopped = folder.with_name(f"{folder.name}-frozen"), []

            def stop():
                has_stopped.append(True)
                if how == "kill":
                    shutil.copytree(folder, frozen)
                raise {"kill": Crash, "error": OSError("the disk is gone"), "interrupt": KeyboardInterrupt}[how]

            try:
                self._run(nth, stop)
            except (Exception, Crash, KeyboardInterrupt):
                if not has_stopped:
                    raise
            if frozen.exists():
                shutil.rmtree(folder)
                frozen.rename(folder)
        for target in self.targets:
            self._compare(target)

    def event_when_skips_a_write(self):
        if not self.has_guards:
            raise NotNow
        self.load(skips=self.chance.randrange(len(self.targets)))

    def event_stop_before_a_write(self):
        if not self.has_guards:
            raise NotNow
        self._run(stops_at=(first := self.chance.randrange(len(self.targets))))
        for number, target in enumerate(self.targets):
            self._compare(target, may_have=number < first)

    def event_bad_row_is_mended(self):
        row = self._add_rows(self.chance.choice(self.items))[-1]
        self.rows[row.id] = row._replace(n=-1)
        assert "n >= 0" in self._failure()
        for target in self.targets:
            self._compare(target)
            assert row.id not in [kept.id for kept in target.rows]
        self.rows[row.id] = row

    # What happens to the source.

    def event_new_rows(self):
        for item in self.items:
            if self.chance.random() < 0.8:
                self._add_rows(item)

    def _add_rows(self, item):
        """The first may be as new as the last so far, or go to the end of the last file."""
        chance, earlier, rows = self.chance, self._rows_of(item), []
        file = f"{self.now:%m-%d}-{item}.csv"
        if earlier and earlier[-1].file not in self.source.archived and chance.random() < 0.3:
            file = earlier[-1].file
        tied, self.now = max((row.at for row in earlier), default=self.now), self.now + timedelta(days=1)
        for at in [chance.choice([tied, self.now]), self.now, self.now][: chance.randint(1, 3)]:
            rows.append(Row(next(self.ids), chance.randrange(10**9), item, at, file))
        self.rows |= {row.id: row for row in rows}
        return rows

    def event_late_row(self):
        rows = self._rows_of(self.chance.choice(self.items))
        if not self.column or (id := self.chance.choice(rows).id - 1) in self.rows:
            raise NotNow
        at = max(row.at for row in rows) - timedelta(minutes=self.chance.randint(1, 50))
        self.rows[id] = Row(id, self.chance.randrange(10**9), rows[0].item, at)

    def event_edited_row(self):
        """Upserts take a row whose time or file has changed. Appends pass over one whose id is the same."""
        row = self.chance.choice(list(self.rows.values()))
        if self.modes != (["append"] if self.column == "id" else ["upsert"]):
            raise NotNow
        self.now += timedelta(days=1)
        self.rows[row.id] = row._replace(n=self.chance.randrange(10**9), at=self.now)

    def event_file_is_deleted(self):
        files = sorted({row.file for row in self._rows_of(self.chance.choice(self.items))})
        if self.column or len(files) < 2:
            raise NotNow
        self.rows = {id: row for id, row in self.rows.items() if row.file != files[0]}

    def event_file_is_moved(self):
        """Only one that each target has had as it is, since any other may as well be a new one."""
        file = self.chance.choice(list(self.rows.values())).file
        rows = [row for row in self.rows.values() if row.file == file]
        targets = [target for target in (*self.targets, *self.others) if target.had]
        if self.column or not all(self._version(row, target) in target.had for target in targets for row in rows):
            raise NotNow
        self.source.archived.add(file)

    def event_item_is_added(self):
        if not self.has_loop or len(self.items) > 2 or not self._may_change("steps"):
            raise NotNow
        self.items.append("c")
        self._add_rows("c")

    def event_source_is_another(self):
        """An append then asks whether the rows are the same."""
        is_plain = self.column and self.modes == ["append"] and not self.new_source
        if not (is_plain and all(target.had for target in self.targets) and self._may_change("steps")):
            raise NotNow
        self.load()
        old, self.source = self.source, Source(self.world, self.source.kind, "mall")
        assert "new_source" in self._failure()
        for target in self.targets:
            self._compare(target, may_have=False)
        if self.chance.random() < 0.5:
            self.source = old
        else:
            self.new_source = "continue"
            self._may_change("steps")

    # What happens to the targets.

    def _add_target(self, kind):
        mode = self.chance.choice(self.modes)
        kind = kind.replace("parquet", "jsonl") if mode == "append" else kind
        place, name = Table if kind in TABLES else Files, f"t{len(self.targets)}"
        self.targets.append(Target(place(self.world, kind, name, mode, other=False)))
        self.others.append(Target(place(self.world, kind, name, mode, other=True)))

    def event_target_is_added(self):
        if len(self.targets) > 2:
            raise NotNow
        self._add_target(self.chance.choice(self.kinds))

    def event_target_is_another_of_the_same_name(self):
        if not self._may_change("steps"):
            raise NotNow
        number = self.chance.randrange(len(self.targets))
        self.targets[number], self.others[number] = self.others[number], self.targets[number]

    def event_target_is_dropped(self):
        if not (target := self.chance.choice(self.targets)).exists:
            raise NotNow
        target.place.drop()
        target.rows, target.had, target.changes, target.exists, target.respelt = [], set(), set(), False, False
        if self.chance.random() < 0.4:
            self.story.append("made anew")
            self._add_foreign_row(target)

    def event_target_is_emptied(self):
        if not (target := self.chance.choice(self.targets)).rows:
            raise NotNow
        target.place.empty()
        target.rows = []

    def event_another_writer_adds_a_row(self):
        self._add_foreign_row(self.chance.choice(self.targets))

    def _add_foreign_row(self, target):
        row = Row(next(self.ids), 0, "x")
        if self.chance.random() < 0.3 or not target.place.add(row):
            record = dict(zip(row._fields[:3], row, strict=False))
            self.world.write(
                "other.yaml", json.dumps({"pipeline": [{"use": {"value": [record]}}, self._write(target)]})
            )
            PipelineContext(self.world.folder / "other.yaml").execute()
        target.rows, target.exists = sorted([*target.rows, row]), True

    def event_target_is_respelt(self):
        if not (target := self.chance.choice(self.targets)).exists:  # a new table gets its name as it is spelt
            raise NotNow
        target.respelt = not target.respelt

    # What happens to the project.

    def event_state_is_lost(self):
        if not (state := self.world.folder / ".pipecfg").exists():
            raise NotNow
        shutil.rmtree(state)

    def event_state_is_restored(self):
        """From a copy that is one load behind."""
        state, copy = self.world.folder / ".pipecfg", self.world.folder / "state-copy"
        if not state.exists():
            raise NotNow
        shutil.copytree(state, copy)
        self.event_new_rows()
        self.load()
        shutil.rmtree(state)
        copy.rename(state)

    def event_project_moves(self):
        folder = self.world.folder
        self.world.folder = shutil.copytree(folder, folder.with_name(f"{folder.name}-moved"))
        shutil.rmtree(folder)

    def event_config_is_renamed(self):
        if not self._may_change("name"):
            raise NotNow
        (self.world.folder / self.config).unlink(missing_ok=True)
        self.config = f"daily-{self.config}"

    def event_job_is_renamed(self):
        if not self._may_change("name"):
            raise NotNow
        self.job += "s"

    def event_steps_are_edited(self):
        if not self._may_change("steps"):
            raise NotNow
        self.edits += 1

    def _may_change(self, what):
        """Note a change to the pipeline, unless some target would then see both kinds at once."""
        targets = [target for target in (*self.targets, *self.others) if target.had]
        if any(target.changes - {what} for target in targets):
            return False
        for target in targets:
            target.changes.add(what)
        return True

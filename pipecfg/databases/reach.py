"""Finds the tables behind a step's location in a database: those that its SQL names, and those behind views."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from pipecfg.storage.locations import Location, may_be_equal

if TYPE_CHECKING:
    from pipecfg.databases.catalogue import Catalogue
    from pipecfg.databases.sql_tables import SqlTables


@dataclass
class Reach:
    """What a step touches, table by table. A location in a database that has no table stands for any."""

    touched: list[Location] = field(default_factory=list)
    unseen: list[Location] = field(default_factory=list)  # what it may touch besides, as through a trigger


class Tables:
    """Asks each database for its catalogue once, and knows the views that the pipeline's own statements create."""

    def __init__(self, *, may_ask: bool) -> None:
        self._may_ask = may_ask
        self._catalogues: dict[tuple[str, str], Catalogue | None] = {}
        self._new_views: dict[Location, list[SqlTables]] = {}

    def note_views(self, locations: Iterable[Location]) -> None:
        for location in (location for location in locations if location.writes and location.query):
            for name, use in _tables_in(location, str(location.query)).views.items():
                uses = self._new_views.setdefault(self._whole(location).at(name), [])
                uses += [] if use in uses else [use]

    def reach(self, locations: list[Location], *, is_only_job: bool = False) -> Reach:
        """Nothing waits for what the only job writes, so no database is asked about that."""
        self.note_views(locations)
        found = Reach()
        for location in locations:
            if location.query is None and (location.table is None or (location.writes and is_only_job)):
                found.touched.append(location)
            else:
                self._add(location, found)
        return Reach(list(dict.fromkeys(found.touched)), list(dict.fromkeys(found.unseen)))

    def _add(self, location: Location, found: Reach) -> None:
        whole, (catalogue, is_sure) = self._whole(location), self._catalogue(location)
        if location.query:
            use = _tables_in(location, location.query)
            places = list(self._used_by(whole, use))
            found.unseen += (whole.at(f"{schema}.*") for schema in use.schemas)
            if not use.is_complete and location.text.startswith("duckdb"):  # whose SQL can name files
                found.unseen.append(Location("*", location.folder, location.writes, known=False))
        else:
            places = list(self._behind(whole.at(str(location.table))))
        found.touched += places
        triggered = list(map(whole.at, catalogue.triggered))
        if not is_sure or any(place.writes and any(map(place.overlaps, triggered)) for place in places):
            found.unseen.append(whole)

    def _used_by(self, whole: Location, use: "SqlTables") -> Iterator[Location]:
        from pipecfg.databases.sql_tables import Action

        for name in use.reads:
            yield from self._behind(replace(whole.at(name), writes=False))
        for action, name in use.changes if whole.writes else ():
            changes_rows = action in (Action.FILL, Action.DELETE, Action.EMPTY)
            yield from self._behind(whole.at(name)) if changes_rows else [whole.at(name)]
        yield from self._besides_tables(whole, use)

    def _behind(self, table: Location) -> list[Location]:
        """Return a table, or a view and all that it stands for."""
        found, hidden = [table], list[Location]()
        for place in found:
            for use in self._views_at(place):
                found += [inner for name in use.reads if (inner := table.at(name)) not in found]
                hidden += self._besides_tables(replace(table, table=None), use)
        return found + hidden

    def _views_at(self, place: Location) -> Iterator["SqlTables"]:
        """Yield what a view reads: as the database has it now, and as the pipeline defines it."""
        schema, name = place.schema_and_name
        for view_schema, view, sql in self._catalogue(place)[0].views:
            if may_be_equal(name, view.casefold()) and may_be_equal(schema, view_schema.casefold()):
                yield _tables_in(place, sql or "?")  # MySQL hides the SQL from some users
        yield from (use for view, uses in self._new_views.items() if view.overlaps(place) for use in uses)

    def _besides_tables(self, whole: Location, use: "SqlTables") -> Iterator[Location]:
        """Yield the files that SQL reads, and the whole database if it may use any table."""
        yield from (Location(file, whole.folder) for file in use.files)
        if not (use.is_complete and use.functions.isdisjoint(self._catalogue(whole)[0].functions)):
            yield whole

    def _whole(self, location: Location) -> Location:
        return replace(location, table=None, query=None, default_schema=self._catalogue(location)[0].default_schema)

    def _catalogue(self, location: Location) -> tuple["Catalogue", bool]:
        """Return the database's catalogue, or else an empty one, and whether that can be relied on."""
        from pipecfg.databases.catalogue import Catalogue, catalogue_of

        if not (self._may_ask and location.known):
            return Catalogue(), not self._may_ask
        if (key := (location.identity, location.text)) not in self._catalogues:  # each user has a default schema
            self._catalogues[key] = catalogue_of(location.text, location.folder)
        return self._catalogues[key] or Catalogue(), self._catalogues[key] is not None


def _tables_in(location: Location, sql: str) -> "SqlTables":
    from pipecfg.databases.sql_tables import tables_in

    return tables_in(sql, location.text)

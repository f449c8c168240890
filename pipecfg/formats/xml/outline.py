"""Finds which elements XML files have, which of them repeat, and which are the rows."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pipecfg.errors import DataError
from pipecfg.formats.inference.sheets import MAX_COLUMNS
from pipecfg.formats.xml.parser import XmlParser
from pipecfg.storage.files import File


@dataclass(eq=False)
class Outline:
    """What is known of all the elements at one path."""

    path: str  # with dots
    children: dict[str, "Outline"] = field(default_factory=dict)
    attributes: set[str] = field(default_factory=set)
    repeats: bool = False  # within one parent

    @property
    def has_parts(self) -> bool:
        return bool(self.attributes or self.children)

    @property
    def size(self) -> int:
        """Return the number of different attributes and elements within it."""
        return len(self.attributes) + sum(1 + child.size for child in self.children.values())

    def descendants(self, *, within_repeated: bool = True) -> Iterator["Outline"]:
        for child in self.children.values():
            yield child
            if within_repeated or not child.repeats:
                yield from child.descendants(within_repeated=within_repeated)


def outline_of(files: Sequence[File], encoding: str | None) -> Outline:
    """Return the outline whose children are the files' roots."""
    top, paths = Outline(""), 0
    open_elements = [(top, set[str]())]  # each with the names of its children so far

    def start(name: str, attributes: dict[str, str]) -> None:
        nonlocal paths
        parent, seen = open_elements[-1]
        if (own := parent.children.get(name)) is None:
            if (paths := paths + 1) > MAX_COLUMNS:
                parser.fail(f"there are over {MAX_COLUMNS:,} different elements, which is the limit")
            own = parent.children[name] = Outline(f"{parent.path}.{name}" if parent.path else name)
        own.repeats |= name in seen
        own.attributes.update(attributes)
        seen.add(name)
        open_elements.append((own, set()))

    for file in files:
        open_elements[0][1].clear()
        parser = XmlParser(file, encoding, start, len, open_elements.pop)
        deque(parser.steps(), maxlen=0)
    return top


def _larger_after(parent: Outline, rows: Outline) -> list[Outline]:
    """Return the larger elements that follow the rows. They may be rows too, as a statement's only entry is."""
    children = list(parent.children.values())
    for place, child in enumerate(children):
        if child is rows or rows in child.descendants():
            return [*_larger_after(child, rows), *(later for later in children[place + 1 :] if later.size > rows.size)]
    return []


def _possible_rows(whole: Outline) -> list[str]:
    """Return the paths that may be the only row, if the element has no values of its own but a header and a body."""
    if len(whole.children) < 2 or not all(child.children for child in whole.children.values()):
        return []
    chain = [whole]
    while (largest := max(chain[-1].children.values(), key=lambda child: child.size)).children:
        chain.append(largest)
    return [own.path for own in chain[:4]]


def find_rows(label: str, top: Outline, records: str | None) -> Outline | None:
    """Return the elements that are the rows. None means that their place is there, but empty."""
    repeated = [own for own in top.descendants(within_repeated=False) if own.repeats]
    likely = [own for own in repeated if own.has_parts] or repeated
    if records in (None, "."):
        likely += _larger_after(top, likely[0]) if len(likely) == 1 and likely[0].has_parts else []
        if len(top.children) > 1 or len(likely) > 1:
            choices = ", ".join(own.path for own in likely or top.children.values())
            raise DataError(f"{label} has several kinds of rows; set `records:` to one of {choices}")
        innermost = next(iter(top.children.values()))
        while len(children := list(innermost.children.values())) == 1 and not innermost.repeats:
            if not (children[0].has_parts or children[0].repeats):
                break
            innermost = children[0]
        if likely and likely[0].has_parts:
            return likely[0]
        if records is None and not repeated and (choices := ", ".join(_possible_rows(innermost))):
            raise DataError(f"{label} has no element that repeats; set `records:` to one of {choices}")
        return innermost if innermost.has_parts or innermost.repeats else None

    def at(path: str) -> list[Outline]:
        exact = [own for own in top.descendants() if own.path == path]
        return exact or [own for own in top.descendants() if own.path.endswith(f".{path}")]

    path = ".".join(name.rpartition(":")[2] for name in str(records).split("."))
    if len(found := at(path)) == 1:
        children = list(found[0].children.values())  # the path may end at the list, as in JSON
        return children[0] if not found[0].repeats and len(children) == 1 and children[0].repeats else found[0]
    if not found and any(not parent.children for parent in at(path.rpartition(".")[0])):
        return None
    choices = ", ".join(own.path for own in (found or likely or list(top.descendants()))[:10])
    raise DataError(f"{label} has no single element '{records}' to take `records` from (there are: {choices})")

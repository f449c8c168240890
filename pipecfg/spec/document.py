"""Parse YAML into lists, mappings and scalars that know their line numbers. Tags construct nothing."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipecfg.errors import ConfigError, Fault, UsageError
from pipecfg.security.redaction import without_passwords
from pipecfg.spec.scalars import parse_scalar
from pipecfg.spec.yaml_advice import explain_syntax_error, quoting_fix
from pipecfg.text import truncate

MAX_BYTES = 2_000_000
MAX_DEPTH = 50
MAX_QUOTING_FIXES = 10  # each takes another pass over the file
MAX_VALUES = 1_000_000  # with every alias expanded
MAX_CHARACTERS = 20_000_000  # likewise


class YamlMapping(dict[Any, Any]):
    def __init__(self) -> None:
        self.lines: dict[Any, int] = {}  # of each key


class YamlList(list[Any]):
    def __init__(self) -> None:
        self.lines: dict[int, int] = {}  # of each item


def line_of(container: object, key: Any, default: int | None = None) -> int | None:
    """Return the line of a key or an item. A config that was given as a Python mapping has no lines."""
    return container.lines.get(key, default) if isinstance(container, YamlMapping | YamlList) else default


@dataclass(frozen=True, eq=False, repr=False)
class Document:
    """The name and the lines of a config file, which its faults quote."""

    file: str
    lines: list[str] = field(default_factory=list)

    def fault(self, line: int | None, message: str) -> Fault:
        text = without_passwords(self.lines[line - 1].strip()) if line and line <= len(self.lines) else ""
        return Fault(self.file, line, without_passwords(message), truncate(text, 200))


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError([Fault(str(path), None, f"cannot be read: {error.strerror}")]) from None
    if len(data) > MAX_BYTES:
        raise ConfigError([Fault(str(path), None, f"is too large: the limit is {MAX_BYTES:,} bytes")])
    with suppress(UnicodeDecodeError):  # what is valid UTF-8 is never left to a guess
        return data.decode("utf-8-sig")
    from charset_normalizer import from_bytes

    # A step's `encoding: cp1252` is no declaration of the config's own.
    text = from_bytes(data, cp_isolation=["utf_16", "cp1252"], threshold=1, preemptive_behaviour=False).best()
    if text is None:
        raise ConfigError([Fault(str(path), None, "is not text: save it as UTF-8")])
    return str(text).removeprefix("\ufeff")


def parse_yaml(text: str, file: str) -> tuple[Document, object, list[Fault]]:
    """Return the document, its value and its faults. Raise `ConfigError` if no value can be parsed."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    document = Document(file, text.split("\n"))
    if len(text) < MAX_VALUES:
        with suppress(_Unusual):
            return document, _EverydayYaml(document.lines).root(), []
    return document, *_parse_any_yaml(document)


def _parse_any_yaml(document: Document) -> tuple[object, list[Fault]]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError
    from ruamel.yaml.reader import ReaderError

    lines, quoting_faults = list(document.lines), list[Fault]()
    while True:  # a line that lacks quotes is reported and fixed, so that the faults after it are found too
        builder = _ValueBuilder(document, YAML(typ="base", pure=True).parse("\n".join(lines)), quoting_faults)
        try:
            value = builder.build_root()
            suspects, fatal = builder.split_at_commas, None
        except MarkedYAMLError as error:
            marks = filter(None, [error.problem_mark, error.context_mark])
            suspects, fatal = (
                [builder.position(mark.line + 1) for mark in marks],
                builder.fatal_error(*explain_syntax_error(error, lines)),
            )
        except _UndefinedAnchor as error:
            suspects, fatal = [builder.position(error.line)], builder.fatal_error(error.line, str(error))
        except ReaderError as error:
            line = "\n".join(lines).count("\n", 0, error.position) + 1
            raise builder.fatal_error(line, f"the control character U+{error.character:04X} is not allowed") from None
        fixes = ((n, quoting_fix(lines[n - 1], in_braces=inside)) for n, inside in suspects if n <= len(lines))
        number, fix = next((found for found in fixes if found[1]), (0, None))
        if fix and len(quoting_faults) < MAX_QUOTING_FIXES:
            lines[number - 1] = fix[0]
            quoting_faults.append(document.fault(number, fix[1]))
        elif fatal:
            raise fatal
        else:
            return value, builder.faults


def yaml_value(text: str) -> object:
    """Return the value of YAML that is no config, such as a typed list. Raise `UsageError` if it has a fault."""
    try:
        _, value, faults = parse_yaml(text, "")
    except ConfigError as error:
        value, faults = None, error.faults
    if faults:
        raise UsageError(faults[0].message)
    return value


class _Unusual(Exception):
    """The text is not everyday YAML, so the full parser has to read it."""


class _EverydayYaml:
    """Reads lists and mappings whose values each stand on one line, which most configs keep to.

    It gives what the full parser would, or gives up. That one takes ten times as long, and has to be imported first.
    """

    _KEY = re.compile(r"([A-Za-z_][A-Za-z0-9_-]{0,99}):(?: +|$)")
    _IN_BRACES = re.compile(r"(?:[^][{},:#?]|:[A-Za-z0-9/])*")

    def __init__(self, lines: list[str]) -> None:
        self._parts: list[tuple[int, int, str]] = []  # the line, column and text of each dash and of what follows
        for number, line in enumerate(lines, 1):
            if not line.isprintable():
                raise _Unusual
            text = line.lstrip()
            while text.startswith("- "):
                self._parts.append((number, len(line) - len(text), "-"))
                text = text[2:].lstrip()
            if text and text[0] != "#":
                self._parts.append((number, len(line) - len(text), text.rstrip()))
        self._parts = [(0, -1, ""), *reversed(self._parts)]  # the next one is last

    def root(self) -> YamlMapping:
        value = self._block(1)
        if len(self._parts) != 1 or not isinstance(value, YamlMapping):
            raise _Unusual
        return value

    def _block(self, depth: int) -> object:
        parts = self._parts
        line, column, text = parts[-1]
        if depth >= MAX_DEPTH or not text:
            raise _Unusual
        if text == "-":
            items = YamlList()
            while parts[-1][1:] == (column, "-"):
                parts.pop()
                if parts[-1][1] <= column:
                    raise _Unusual
                items.lines[len(items)] = parts[-1][0]
                items.append(self._block(depth + 1))
            return items
        if not self._KEY.match(text):
            return self._rest_of_line(parts.pop()[2], line, depth)
        mapping = YamlMapping()
        while parts[-1][1] == column:
            line, _, text = parts.pop()
            key, text = self._key(text, mapping, line)
            if text and text[0] != "#":
                mapping[key] = self._rest_of_line(text, line, depth + 1)
            else:
                has_block = parts[-1][1] > column or parts[-1][1:] == (column, "-")
                mapping[key] = self._block(depth + 1) if has_block else None
        return mapping

    def _key(self, text: str, mapping: YamlMapping, line: int) -> tuple[str, str]:
        """Return the key that the text starts with, and the text after its colon."""
        found = self._KEY.match(text)
        if not found or found[1] in mapping or parse_scalar(found[1]) != found[1]:
            raise _Unusual
        mapping.lines[found[1]] = line
        return found[1], text[found.end() :]

    def _rest_of_line(self, text: str, line: int, depth: int) -> object:
        if text[0] not in "[{'\"":
            return self._unquoted(text.partition(" #")[0])
        value, rest = self._inline(text, line, depth)
        if rest and not (rest[0] == " " and rest.lstrip()[0] == "#"):
            raise _Unusual
        return value

    def _inline(self, text: str, line: int, depth: int) -> tuple[object, str]:
        """Return the value that the text starts with, as it is spelled within braces, and the text after it."""
        if depth >= MAX_DEPTH or not text:
            raise _Unusual
        if text[0] in "'\"":
            quoted, closed, rest = text[1:].partition(text[0])
            if not closed or "\\" in quoted:
                raise _Unusual
            return quoted, rest
        if text[0] not in "[{":
            found = self._IN_BRACES.match(text)
            if not found or not found[0] or found[0].count("(") > found[0].count(")"):  # a comma may have cut it
                raise _Unusual
            return self._unquoted(found[0]), text[found.end() :]
        end = "]" if text[0] == "[" else "}"
        values: YamlList | YamlMapping = YamlList() if end == "]" else YamlMapping()
        while True:
            text = text[1:].lstrip()
            if isinstance(values, YamlList):
                values.lines[len(values)] = line
                item, text = self._inline(text, line, depth + 1)
                values.append(item)
            else:
                key, text = self._key(text, values, line)
                values[key], text = self._inline(text, line, depth + 1)
            text = text.lstrip()
            if text.startswith(end):
                return values, text[1:]
            if not text.startswith(","):
                raise _Unusual

    def _unquoted(self, text: str) -> object:
        text = text.rstrip()
        is_signed = text[0] == "-" and text[1:2].isdigit()
        if (text[0] in "-?:,[]{}#&*!|>%@`" and not is_signed) or ": " in text or text[-1] == ":":
            raise _Unusual
        return parse_scalar(text)


class _UndefinedAnchor(Exception):
    def __init__(self, line: int, anchor: str) -> None:
        super().__init__(f"no anchor &{anchor} is defined above; quote a value that starts with *")
        self.line = line


class _ValueBuilder:
    """Builds values straight from the parser's events, counting as it goes, so that a limit is hit early."""

    def __init__(self, document: Document, stream: Iterator[Any], faults: list[Fault]) -> None:
        self.document, self.stream = document, stream
        self.faults = list(faults)
        self.split_at_commas: list[tuple[int, bool]] = []  # where a value may have been cut into several
        self.open_braces: list[int] = []  # the line of each { and [ that is not closed yet
        self.anchors: dict[str, tuple[object, int, int, int]] = {}  # value, values, characters, height
        self.values = self.characters = self.deepest = 0

    def fatal_error(self, line: int, message: str) -> ConfigError:
        """Return an error with the faults so far and this one."""
        return ConfigError([*self.faults, self.document.fault(line, message)])

    def position(self, line: int) -> tuple[int, bool]:
        """Return the line number, and whether that line starts inside braces."""
        return line, bool(self.open_braces) and self.open_braces[0] < line

    def build_root(self) -> object:
        from ruamel.yaml import events

        found = []
        for event in self.stream:
            if isinstance(event, events.NodeEvent) and (value := self.build_value(event, 1)) is not None:
                found.append(value)
                if len(found) > 1:
                    raise self.fatal_error(
                        event.start_mark.line + 1, "a second YAML document starts here; one is allowed"
                    )
        return found[0] if found else None

    def build_value(self, event: Any, depth: int) -> object:
        from ruamel.yaml import events

        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self.anchors:
                raise _UndefinedAnchor(line, event.anchor)
            value, values, characters, height = self.anchors[event.anchor]
            self.check_limits(line, values, characters, depth + height)
            return value
        if event.ctag and event.tag not in ("tag:yaml.org,2002:str", "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map"):
            self.faults.append(self.document.fault(line, "YAML tags are not allowed; quote text that starts with !"))
        values, characters, deepest = self.values, self.characters, self.deepest
        self.deepest = 0
        if isinstance(event, events.ScalarEvent):
            self.check_limits(line, 1, len(event.value), depth)
            value = self.build_scalar(event)
            if self.open_braces and not event.style and event.value.count("(") > event.value.count(")"):
                self.split_at_commas.append(self.position(line))
        else:
            self.check_limits(line, 1, 0, depth)
            self.open_braces += [line] if event.flow_style else []
            value = (
                self.build_list(depth) if isinstance(event, events.SequenceStartEvent) else self.build_mapping(depth)
            )
            if event.flow_style:
                self.open_braces.pop()
        if event.anchor:
            grown = self.values - values, self.characters - characters, self.deepest - depth
            self.anchors[event.anchor] = value, *grown
        self.deepest = max(self.deepest, deepest)
        return value

    def check_limits(self, line: int, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise self.fatal_error(line, f"nested too deeply: the limit is {MAX_DEPTH} levels")
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values and {MAX_CHARACTERS:,} characters"
            raise self.fatal_error(line, f"too large once its aliases are expanded: the limit is {limit}")

    def build_scalar(self, event: Any) -> object:
        if event.style == '"':  # JSON spells an emoji as two escapes
            return event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return event.value if event.style or event.ctag else parse_scalar(event.value)

    def build_list(self, depth: int) -> YamlList:
        from ruamel.yaml import events

        items = YamlList()
        while not isinstance(event := next(self.stream), events.SequenceEndEvent):
            items.lines[len(items)] = event.start_mark.line + 1
            items.append(self.build_value(event, depth + 1))
        return items

    def build_mapping(self, depth: int) -> YamlMapping:
        from ruamel.yaml import events

        mapping = YamlMapping()
        explicit_keys: set[object] = set()
        while not isinstance(event := next(self.stream), events.MappingEndEvent):
            line = event.start_mark.line + 1
            key = self.build_value(event, depth + 1)
            if isinstance(key, list | dict):
                raise self.fatal_error(line, "a key cannot be a list or a mapping; a template is written ${name}")
            if isinstance(event, events.ScalarEvent) and not isinstance(key, int):
                key = key if isinstance(key, str) else event.value
            value = self.build_value(next(self.stream), depth + 1)
            if key == "<<" and not event.style:
                self.merge(mapping, value, line)
            elif key in explicit_keys:
                message = f"the key '{key}' is repeated; it is first on line {mapping.lines[key]}"
                self.faults.append(self.document.fault(line, message))
            else:
                explicit_keys.add(key)
                mapping[key], mapping.lines[key] = value, line
        return mapping

    def merge(self, mapping: YamlMapping, sources: object, line: int) -> None:
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, YamlMapping):
                raise self.fatal_error(line, "<< takes a mapping or a list of mappings")
            for key in source:
                if key not in mapping:
                    mapping[key], mapping.lines[key] = source[key], source.lines[key]

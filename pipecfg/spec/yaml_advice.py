"""Says why YAML has misread a line, and shows the line with the quotes that it needs."""

import json
import re
from collections.abc import Container
from typing import TYPE_CHECKING

from pipecfg.errors import UsageError

if TYPE_CHECKING:
    from ruamel.yaml.error import MarkedYAMLError

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')"""
_ENTRY = rf"""(\s*(?:-\s+)*(?:(?:{_QUOTED}|[^\s'"{{\[#][^:{{\[#]*?):\s+)?)(.*?)(\s+#.*|\s*)"""
_TOKEN = rf"\$\{{[^{{}}]*\}}|{_QUOTED}|:\s|."
_SPECIAL = tuple("*%@`'\"!&|>")


def quoting_fix(line: str, *, in_braces: bool = False) -> tuple[str, str] | None:
    """Return the line with the quotes that it needs and a message that says why, or None if it needs none.

    >>> print(quoting_fix("- derive: {v: round(x, 2), w: 1}")[1])
    inside {…} or […], a comma ends a value, so quote it: - derive: {v: "round(x, 2)", w: 1}
    """
    entry = re.fullmatch(_ENTRY, line)
    if not entry or len(line) > 2_000:
        return None
    start, value, end = ("", line, "") if in_braces else entry.groups()
    if in_braces or (value.startswith(("{", "[")) and not re.fullmatch(r"\[[^\[\]]*\] +\w.*", value)):
        pieces = [
            (piece, _why_quote(piece, in_braces=True) if is_value else None)
            for piece, is_value in _split_flow_style(value)
        ]
    else:
        pieces = [(value, _why_quote(value, in_braces=False))]
    if not (reason := next((reason for _, reason in pieces if reason), None)):
        return None
    fixed = start + "".join(_quote(piece) if reason else piece for piece, reason in pieces) + end
    return fixed, f"{reason}, so quote it: {fixed.strip()}"


def _split_flow_style(text: str) -> list[tuple[str, bool]]:
    """Split `{…}` or `[…]` into the values that its author meant, marked True, and the punctuation between them."""
    pieces: list[tuple[str, bool]] = []
    value, closers = "", ""
    for token in re.findall(_TOKEN, text):
        ends = not closers and (token in ",]}" or re.fullmatch(r":\s", token))
        if ends or (not value and (token in "[{" or token.isspace())):
            pieces += (value.rstrip(), True), (value[len(value.rstrip()) :] + token, False)
            value = ""
        else:
            closers = closers.removesuffix(token) + {"(": ")", "[": "]"}.get(token, "")
            value += token
    return [*pieces, (value.rstrip(), not closers)]


def _why_quote(value: str, *, in_braces: bool) -> str | None:
    """Return the reason that the value needs quotes, or None."""
    if not value or re.fullmatch(rf"{_QUOTED}|[*&][\w-]+|[|>][-+\d]*|&[\w-]+ .*", value):
        return None
    if value.startswith(("'", '"')):
        return "a value that starts with a quote must end there" if re.match(_QUOTED, value) else None
    if value.startswith(_SPECIAL) or (not in_braces and value.startswith(("[", "{"))):
        return f"YAML has its own meaning for a value that starts with {value[0]}"
    if in_braces and "${" in value:
        return "inside {…} or […], YAML takes a template's braces for its own"
    if in_braces and re.search(r"[,\[]", value):
        return "inside {…} or […], a comma ends a value" if "," in value else "inside {…} or […], a [ starts a list"
    return "a colon and a space start a mapping" if not in_braces and ": " in value else None


def _quote(value: str) -> str:
    if '"' in value or "\\" in value:
        return "'" + value.replace("'", "''") + "'"
    return json.dumps(value, ensure_ascii=False)


def explain_syntax_error(error: "MarkedYAMLError", lines: list[str]) -> tuple[int, str]:
    """Return the line number and the message for a syntax error that quotes do not fix."""
    if "quoted scalar" in (error.context or "") and "found unexpected" in error.problem:
        return error.context_mark.line + 1, "a quote is opened here and never closed"
    number = min(error.problem_mark.line + 1, max(number for number, line in enumerate(lines, 1) if line.strip()))
    line = lines[number - 1]
    if "\t" in line[: len(line) - len(line.lstrip())]:
        return number, "YAML is indented with spaces, and this line has a tab"
    if odd_space := re.search("[\u00a0\u2007\u202f\u200b]", "".join(lines[max(number - 2, 0) : number])):
        number -= odd_space[0] not in line
        return (
            number,
            f"this line has U+{ord(odd_space[0]):04X}, which looks like a space but is none; type a plain space",
        )
    if "escape" in error.problem:
        return number, "inside double quotes a backslash starts an escape; use single quotes, as in 'C:\\data'"
    if "flow" in (error.context or "") and error.context_mark.line + 1 < number:
        return error.context_mark.line + 1, "a { or [ is opened here, and what follows does not fit; is it closed?"
    if "mapping values are not allowed" in error.problem or "<block" in error.problem:
        if first := _misplaced_first_line(lines, number):
            return first, "the indent of this line does not fit the lines below it, which belong to the same block"
        rule = "an option lines up with the name of its step or job, and an argument is indented under it"
        return number, f"the indent of this line does not fit the lines above, or one of them lacks a colon: {rule}"
    return number, f"this is not valid YAML: {error.problem}"


def _misplaced_first_line(lines: list[str], number: int) -> int | None:
    """Return the number of the line above, if it starts a block and is itself the one that is out of line.

    YAML takes a block's indent from its first line, and so finds fault with the second.
    """
    found = ((n, re.match(r"( *)(- )?[^\s#]", line)) for n, line in enumerate(lines, 1))
    entries = [(n, len(match[1]), bool(match[2])) for n, match in found if match]
    above = [entry for entry in entries if entry[0] < number]
    if len(above) < 2 or len(above) == len(entries):
        return None
    (opener, outer, _), (first, indent, is_item) = above[-2:]
    (_, second, is_second_item), *below = entries[len(above) :]
    opens_block = re.sub(r"\s+#.*", "", lines[opener - 1]).rstrip().endswith(":")
    if not opens_block or is_item != is_second_item or indent == second or min(indent, second) <= outer:
        return None
    third = next((later for _, later, _ in below if later in (indent, second) or later <= outer), outer)
    is_odd_one = third == second or (third != indent and (indent - outer) % 2 > (second - outer) % 2)
    return first if is_odd_one else None


def yaml_hint(error: UsageError, line: str, options: Container[str]) -> str | None:
    """Return a hint on how YAML may have misread the line, if that would explain the error."""
    key = re.match(r"\s*(- +)?(\w+):", line)
    if key and key[2] in options and key[2] in (error.near, error.argument):
        return f"'{key[2]}' is an option: it lines up with the name of its step or job, at that indent, with no dash"
    entry = re.fullmatch(_ENTRY, line)
    if entry and not entry[2].startswith(("'", '"', "{", "[")):
        open_quote = entry[2].count("'") % 2 or entry[2].count('"') % 2
        if re.match(r" #\S", entry[3]) or (open_quote and entry[3].strip()):
            whole = _quote(entry[2] + entry[3])
            return f"YAML takes ' #' for the start of a comment; to keep it, quote the value: {whole}"
    text = error.formula
    if text is not None and re.fullmatch(r"[^'\"`()=<>*+|]*", text):
        sql_text = f"\"'{text}'\""
        if f'"{text}"' in line and " " in text:
            return f"YAML takes the quotes away; write '`{text}`' for a column, or {sql_text} for text"
        if f"'{text}'" in line or f'"{text}"' in line:
            return f"YAML takes the quotes away, so SQL sees none; for text, write {sql_text}"
        if text == error.near and not error.suggestion:
            return f"for text, write {sql_text}"
    return None

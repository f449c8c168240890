"""Finds the header: the line of names right above the body.

In doubt the header is the first row, since that choice loses no row.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from pipecfg.errors import DataError
from pipecfg.formats.inference.sheets import Row, value_columns
from pipecfg.formats.options import ReadOptions
from pipecfg.text import truncate

MAX_ROWS_ABOVE = 100
_ROWS_BELOW = 20
_MORE_ROWS = 2  # of names, and of units, below the header
_MAX_RESULTS = 4  # different words that a first row of data may have for its values, as in `Blank,ND,BDL,trace`
_COLUMN_NAME = re.compile("[a-z][a-z0-9_]*")
_ADDRESS = re.compile(r"\S+@\S+\.\w+|\w+://\S+")
_SERIAL = re.compile(r"\d{3}|\d\.\d")  # as in the number of an account, a model or a version
_LABEL = re.compile(
    r"(?i):\s*$|\b(account|balance|total|currency|period|from|to|date|time|created|generated|exported|iban|konto\w*|saldo"
    r"|operator|instrument|device|model|serial|version|site|sample|rate|gain|interval|units?)\b"
)
_UNIT = re.compile(
    r"[(\[].*[)\]]|\S{0,6}[°%‰µμ²³Ω€$£]\S{0,6}(?: \w+)?|(?!(?i:n/a))[A-Za-z]{1,4}(?:/[A-Za-z]{1,3}\^?\d?)+"
    r"|[kcmnuhMG]?(?:m|g|s|l|L|V|A|W|Wh|J|N|Pa|Hz|bar|mol|B)[23]?|[CFKht]|EUR|USD|GBP|CHF|UTC|pp[mb]|dBm?|rpm|psi|mph"
    r"|(?i:deg(?:rees?)?[ _]?\w*|yr|mo|dy|hr|mn|min|sec|ft|in|lbs?|kn|kt|pcs|percent"
    r"|units?|einheit|unité|[ymdhs]{2,4}(?:\W[ymdhs]{2,4})+)"
)

ROWS_AHEAD = 8  # that tell whether a table begins


class Head(NamedTuple):
    """The rows above a table's body, by their index."""

    names: list[str]
    rows: range  # that hold the names
    body: int  # the first row below them and any units


def find_header(rows: Sequence[Row], separator: str = "") -> int:
    """Return the index of the header among the first rows of a sheet, or of the first row if there is none."""
    top = header = _below_comments(rows)
    for index in range(top + 1, min(len(rows), top + MAX_ROWS_ABOVE)):
        above = rows[top:index]
        if _ends_in_data(above) and not (above[-2].could_be_header and above[-2].extent > rows[index].extent):
            break
        if not (rows[index].is_comment and above[-1].is_comment) and _heads_body(
            rows[index], above, rows[index + 1 : index + 1 + _ROWS_BELOW]
        ):
            if _holds_table(above, len(rows[index].filled)):
                break
            header = index
    return _below_titles(rows, header, separator)


def _below_titles(rows: Sequence[Row], header: int, separator: str) -> int:
    """Return the index of the first row of values, if the lines above it are too short to name its columns."""

    def is_values(row: Row) -> bool:
        return len(row.values) > max(1, 0.8 * len(row.filled))

    for index in range(header + 1, min(len(rows) - 1, header + MAX_ROWS_ABOVE)):
        body, width = rows[index : index + ROWS_AHEAD], len(rows[index].cells)
        alike = (row for row in body if is_values(row) and len(row.cells) == width)
        if is_values(body[0]) and len([*alike]) > max(1, len(body) - 2):
            widths = [len(row.cells) for row in rows[header:index]]
            are_titles = max(widths) * 2 <= width or (separator == " " and len(widths) > 1 and width not in widths)
            has_decimal_commas = separator == "," and width == 2 and all(row.cells[-1].isdigit() for row in body)
            return index if are_titles and not has_decimal_commas else header
        if separator != " " and len(rows[index].cells) == len(rows[header].cells) > 1:
            break
    return header


def read_head(rows: Sequence[Row], header: int, options: ReadOptions, place: str, above: int) -> Head:
    """Look up and down from the header, which has so many lines `above` it, for more names and for units."""
    first, end = header, header + 1
    if header and _spans(rows[header - 1], rows[header]) and options.header_rows != 1:
        first -= 1
    if options.header_rows:
        end = min(first + options.header_rows, len(rows))
        return Head(_joined_names(rows[first:end]), range(first, end), end)
    page = list(takewhile(lambda row: row.texts != rows[first].texts, rows[end : end + _MORE_ROWS + _ROWS_BELOW]))
    while end - header <= _MORE_ROWS and _holds_names(rows[end - 1], page):
        end, page = end + 1, page[1:]
    if end - first == 1 and options.header is None and _is_data(rows[header], rows[end:]):
        skip = f"`skip: {above}` with " * bool(header)
        shown = truncate(", ".join(rows[header].filled.values()), 60)
        raise DataError(
            f"{place} looks like values, not names: {shown!r}; set {skip}`header: false` or `header: [the, names]`, "
            "or else `header: true`"
        )
    names = _joined_names(rows[first:end])
    if end - first > 1 and not names[0] and names_labels(page):
        names[: page[0].extent], end, page = map(str.strip, page[0].cells[: page[0].extent]), end + 1, page[1:]
    body = end
    while body < end + _MORE_ROWS and (_are_units(page) or (body > end and _words_above_values(page))):
        body, page = body + 1, page[1:]
    return Head(names, range(first, end), body)


def describe_head(unit: str, numbers: Sequence[int], head: Head) -> list[str]:
    """Return the words for the rows above the header, and for any units. `numbers` say where each row is.

    >>> describe_head("line", [1, 2, 4, 5], Head(["a"], range(2, 3), 4))
    ['lines 1 to 2 above the header', 'the units in line 5']
    """
    count = head.rows.start
    above = f"{unit}s {numbers[0]} to {numbers[count - 1]}" if count > 1 else f"{unit} {numbers[0]}"
    units = [f"the units in {unit} {number}" for number in numbers[head.rows.stop : head.body]]
    return [f"{above} above the header"] * bool(count) + units


def _joined_names(rows: Sequence[Row]) -> list[str]:
    """Join each column's words from top to bottom. A heading also stands above the unheaded names to its right."""
    *upper, last = rows
    width = max(len(row.cells) for row in rows)
    names = [last.filled.get(place, "") for place in range(width)]
    for row in reversed(upper):
        heading = ""
        for place, name in enumerate(names):
            own = row.filled.get(place, heading if name else "")
            names[place], heading = f"{own} {name}".strip(), own if name else ""
    return names


def _is_data(row: Row, body: Sequence[Row]) -> bool:
    """Return whether a first row fits its columns, so that taking it for names would lose it."""
    below = body[:_ROWS_BELOW]
    columns = value_columns(below)
    if row.words & columns or row.numbers_columns:
        return False
    if not (fitting := row.values & columns):
        others = [other for other in body if other.texts != row.texts or row.extent == 1]
        is_doubled = bool(body) and body[0].texts == row.texts  # further down, it may be the header of a joined file
        return is_doubled or any(
            _is_among(row.filled[at], [other.filled.get(at, "") for other in others], at) for at in row.words
        )
    if any(all(other.kind(place) != row.kind(place) for other in below) for place in fitting):
        return False  # such as dates above numbers
    years = [row.filled[place] for place in sorted(row.years)]
    is_series = row.years == row.values and 0 not in row.values and years in (sorted({*years}), sorted({*years})[::-1])
    return not is_series or all(row.years & other.values <= other.years for other in below)


def _is_among(word: str, column: Sequence[str], place: int) -> bool:
    """Return whether the word is one of its column's categories, or an address or a code like most cells."""

    def shape(cell: str) -> str:
        return "@" if _ADDRESS.fullmatch(cell) else re.sub(r"\d+", "#", cell)

    if {*column} == {word, ""}:  # a form's check box
        return False
    if column.count(word) > (place == 0):  # a list of fields may have one called `name`
        counts = Counter(filter(None, [word, *column]))
        if sum(count for count in counts.values() if count > 1) * 2 > counts.total():
            return True
    return (own := shape(word)) != word and sum(shape(cell) == own for cell in column) * 2 > len(column)


def _spans(upper: Row, lower: Row) -> bool:
    """Return whether the upper row holds headings that each stand above several names of the lower one."""
    if lower.after_gap or upper.is_prose or upper.is_comment or upper.values != upper.years or upper.extent == 1:
        return False
    names = list(lower.filled.values())
    starts = [place for place, cell in upper.filled.items() if place and cell != upper.filled.get(place - 1)]
    widths = [
        sum(place in lower.filled for place in range(start, stop))
        for start, stop in pairwise([*starts, max(lower.extent, upper.extent)])
    ]
    if not widths or max(widths) < 2 or upper.extent > lower.extent:
        return False
    repeats = len(set(names)) < len(names)
    if len(starts) == 1:  # two words may as well be a label and its value
        return 0 not in lower.filled or (repeats and 0 not in upper.filled)
    return repeats or 0 not in lower.filled or min(widths) > 1


def _holds_names(header: Row, rows: Sequence[Row]) -> bool:
    """Return whether the first of the rows below a header is a second one. In doubt it is left to `unlike`."""
    if len(rows) < 2 or rows[0].after_gap or _are_units(rows) or len(rows[0].filled) < 2:
        return False
    row, body = rows[0], _first_data(rows)
    if len(_named_columns(rows) - {0}) > 1 and _spans(header, row):
        return True
    if row.values or not body:
        return False
    columns, words = value_columns(body), Counter(row.filled.values())
    if 0 in row.words and _is_among(row.filled[0], [other.filled.get(0, "") for other in body], 0):
        return False  # such as a sample `S1` above `S2`, with words for its results
    if 0 in row.filled or not all(0 in other.filled for other in body):
        are_distinct = len({row.filled.get(place) for place in columns}) == len(columns)
        return columns <= row.words and are_distinct and len(columns) > (1 if 0 in columns else _MAX_RESULTS)
    word, count = words.most_common(1)[0]  # as in a survey's `Response`
    is_caption = count > 1 and not any(word in other.filled.values() for other in body)
    fills_gaps = any(place not in header.filled for place in row.words)
    return _words_above_values(rows) or (0 in columns and (is_caption or fills_gaps))


def names_labels(rows: Sequence[Row]) -> bool:
    """Return whether the first of these rows only names the columns left of the values, as pandas does its index."""
    if not rows or rows[0].extent == 1:
        return bool(rows)
    return len(rows[0].words) == rows[0].extent <= min(value_columns(_first_data(rows)) - {0}, default=0)


def _words_above_values(rows: Sequence[Row]) -> bool:
    """Return whether the first of these rows has no values, and words above most columns of them."""
    columns = value_columns(_first_data(rows)) - {0}
    return bool(columns) and not rows[0].values and len(rows[0].words & columns) * 2 > len(columns)


def _first_data(rows: Sequence[Row]) -> list[Row]:
    """Return the rows with values below the first one, as far as a blank row."""
    return [row for row in (*rows[1:2], *takewhile(lambda row: not row.after_gap, rows[2:])) if row.values]


def _are_units(rows: Sequence[Row]) -> bool:
    """Return whether the first of these rows holds the units of the others."""
    if len(rows) < 2 or rows[0].values:
        return False
    row, columns = rows[0], value_columns(rows[1:])
    units = {place for place, cell in row.filled.items() if _UNIT.fullmatch(cell.lstrip("# "))}
    recurs = any(other.filled.get(place) == row.filled[place] for other in rows[1:] for place in units)
    return not recurs and row.words <= units | columns and len(units & columns) * 2 >= max(len(row.words), 1)


def _named_columns(rows: Sequence[Row]) -> set[int]:
    """Return the columns of values above which the first row has a name, unless it is one of their rows."""
    if len(rows) < 2 or rows[0].values != rows[0].years:
        return set()
    years = {place for place in rows[0].years if not any(place in other.years for other in rows[1:])}
    return value_columns(rows[1:]) & (rows[0].words | years) if years == rows[0].years else set()


def _stands_out(row: Row, below: Sequence[Row]) -> bool:
    """Return whether the row has a word on top of a column of values."""
    return bool(row.words & value_columns(below))


def _below_comments(rows: Sequence[Row]) -> int:
    count = next((index for index, row in enumerate(rows) if not row.is_comment), len(rows))
    if count in (0, len(rows)):
        return 0
    last, first, below = rows[count - 1], rows[count], rows[count + 1 : count + _ROWS_BELOW]
    if len(last.cells) < len(first.cells) or (last.extent == 1 and first.extent > 1):
        return count
    if first.could_be_header and all(len(row.cells) < len(last.cells) for row in (first, *below)):
        return count
    if count > 1 and len(rows[count - 2].cells) == len(first.cells) and _are_units([last, first, *below]):
        return count - 2
    # As wide as the table, so it may be a header such as "#,name" or "# time,volts".
    is_remark = re.match(r"\W+ ", last.cells[0].lstrip()) or count > 1
    if is_remark and first.could_be_header and _stands_out(first, below):
        return count
    is_tag = re.match(r"\W+\w", last.cells[0].strip()) and not re.match(r"\W+ ", last.cells[0].strip())
    return 0 if is_tag and len(rows[0].cells) == len(last.cells) else count - 1  # "#id", then rows "#1", "#2"


def _ends_in_data(rows: Sequence[Row]) -> bool:
    """Return whether these rows have stopped looking like titles, or like labels with their values."""
    last = rows[-1]
    if len(rows) > 1 and 0 in last.values and (len(last.filled) > 1 or 0 in rows[-2].values):
        return True
    table = rows[-4:]
    return len(table) == 4 and all(len(row.filled) > 2 and row.values and not row.is_prose for row in table)


def _heads_body(row: Row, above: Sequence[Row], below: Sequence[Row]) -> bool:
    # A title may hold a comma, and a comment anything.
    wide = [upper for upper in above if len(upper.filled) > 1 and not upper.is_comment]
    wide = [upper for upper in wide if row.is_prose or not upper.is_prose]
    most = max((len(upper.filled) for upper in wide), default=1)
    if len(row.filled) < 2:
        return False
    if len(row.filled) < most:
        return _names_narrower_body(row, above, below)
    clear = row.could_be_header and (_stands_out(row, below) or len(row.years) > 1)
    if len(row.filled) == most:
        turns_numeric = most == 2 and bool(below) and all(0 in lower.values for lower in below)
        return clear and row.after_gap and (turns_numeric or not wide[0].could_be_header)
    if not below:
        return row.could_be_header and row.after_gap and not wide
    if not any(len(lower.filled) > 1 and len(lower.cells) > most for lower in below[:3]):
        return False
    if not wide:
        return clear or _follows_titles(row, above)
    if row.after_gap:
        return clear or (row.could_be_header and sum(len(lower.cells) > most for lower in below) * 2 > len(below))
    labelled = all(upper.filled.get(0, "").endswith(":") for upper in wide)
    return clear and (labelled or len(above[0].filled) == 1 or len(row.filled) > most + 1)


def _names_narrower_body(row: Row, above: Sequence[Row], below: Sequence[Row]) -> bool:
    """Return whether the row names every column of a body that is narrower than the rows above, and unlike them."""
    columns = _named_columns([row, *below])
    are_units = all(map(_UNIT.fullmatch, row.filled.values())) and not above[-1].has_data
    if len(below) < 2 or len(set(row.filled.values())) < row.extent or are_units:
        return False
    if not columns or columns != value_columns(below) or any(lower.extent > row.extent for lower in below):
        return False
    fits_body = any(upper.values & columns and not upper.words & columns for upper in above[1:])
    return row.after_gap or ((above[-1].is_prose or len(columns) > 1) and not fits_body)


def _holds_table(above: Sequence[Row], width: int) -> bool:
    """Return whether the rows above a header are a table of their own, not titles or labels with values."""
    for index, first in enumerate(above):
        starts = index == 0 or first.after_gap or len(first.filled) > len(above[index - 1].filled)
        if starts and not first.is_comment and not first.is_prose:
            body = list(takewhile(lambda row: not row.after_gap, above[index + 1 :]))
            is_label_block = len(body) == 1 and len(first.filled) > width  # names above one row of values
            if body and not is_label_block and _is_table(first, body):
                return True
    return False


def _is_table(first: Row, body: Sequence[Row]) -> bool:
    names = list(first.filled.values())
    words = (first.filled[place] for place in first.filled.keys() - first.years)
    if not first.could_be_header or any(": " in f"{name} " or _SERIAL.search(name) for name in words):
        return False
    if len(names) == 1:
        return bool(_COLUMN_NAME.fullmatch(names[0])) and all(len(row.filled) == 1 for row in body)
    body = [row for row in body if len(row.filled) > 1]
    if body and not any(row.values or row.filled.keys() <= first.filled.keys() for row in body):
        return False  # words scattered over the cells
    if not body or len(names) > 2:
        return len(body) > 1 or any(row.values for row in body)
    if sum(bool(_LABEL.search(row.cells[0])) for row in body) * 2 > len(body):
        return False
    kinds = [{row.kind(place) for row in body} - {None} for place in first.filled]
    if all(len(seen) < 2 for seen in kinds):
        return True
    # The values of labels are of all kinds, whereas a column of numbers has a stray word at most.
    return len(body) > 3 and sum(bool(row.values) for row in body) >= len(body) - 1 and "date" not in kinds[1]


def _follows_titles(row: Row, above: Sequence[Row]) -> bool:
    """Return whether a row below single cells is a header, where nothing further down shows it."""
    if row.after_gap:
        return 0 not in row.values
    if row.is_prose or 0 not in above[0].filled or _COLUMN_NAME.fullmatch(above[0].cells[0]):
        return False  # the first row may be a header such as ",total" or "tags"
    unpadded = all(len(upper.cells) < len(row.cells) or upper.is_prose for upper in above)
    if len(above) > 1 and " " not in above[0].filled[0]:
        return False  # one word with lines below it is more likely a column than a title
    if not row.could_be_header:  # such as dates for names
        is_spaced_header = len(above[0].cells) == len(row.cells) > 2
        return 0 not in row.values and unpadded and len(above) == 1 and not is_spaced_header
    return len(above) <= 5 and (unpadded or len(row.filled) > 2)

"""Columns that go by different names in the files of one `read`."""

from collections.abc import Sequence
from itertools import permutations

from pipecfg.errors import UsageError
from pipecfg.io.inference.sheets import align_names
from pipecfg.io.read_options import ReadOptions

_MAX_HEADERS = 50  # different ones, that are compared with each other


def renamed_headers(headers: Sequence[Sequence[str]], options: ReadOptions) -> list[list[str]]:
    """Return each file's column names for stacking, after `rename`. A name in it that no file has is passed over."""
    pairs = options.rename if isinstance(options.rename, tuple) else ()
    new_names = {old.casefold(): new for old, new in pairs} | dict(pairs)
    renamed = [[new_names.get(name, new_names.get(name.casefold(), name)) for name in header] for header in headers]
    for names in renamed:
        for new in (new for _, new in pairs if names.count(new) > 1):
            raise UsageError(f"`rename` would give one file two columns '{new}'", new)
    return align_names(renamed)


def suspected_renames(labels: Sequence[str], headers: Sequence[Sequence[str]], options: ReadOptions) -> dict[str, str]:
    """Return an error for each column that a file lacks while it has one that the column's files lack."""
    if options.rename is False:
        return {}
    different = {frozenset(header): (label, header) for label, header in reversed([*zip(labels, headers, strict=True)])}
    files = list(different.values())[::-1][:_MAX_HEADERS]
    errors: dict[str, str] = {}
    for (label, header), (other_label, other) in permutations(files, 2):
        for name in (name for name in header if name not in other and name not in errors):
            beside = {each for _, names in files if name in names for each in names}
            if spare := [each for each in other if each not in beside]:
                old = min(spare, key=lambda each: abs(other.index(each) - header.index(name)))
                errors[name] = (
                    f"{other_label} lacks the column '{name}' of {label}, but has '{old}'; if they are one column, "
                    f'set `rename: {{"{old}": "{name}"}}`, and if not, `rename: false`'
                )
    return errors

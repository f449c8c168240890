"""What a function's code uses, read from the code that really runs, and not from a source file."""

import dis
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from types import CodeType

from pipecfg.state.cache.digests import Uncacheable

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_FILE_NAME = re.compile(r"\.[A-Za-z]\w{0,7}$")
_FIELD = re.compile(r"\{[^{}]*\}|%(\(\w+\))?\d*[sd]")
_PLUMBING = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL")


@dataclass
class Uses:
    globals: set[tuple[str, ...]] = field(default_factory=set)  # each with the attributes that are taken from it
    imports: set[tuple[str, tuple[str, ...]]] = field(default_factory=set)  # a module, and what is taken from it
    names: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)


def uses_of(code: CodeType) -> Uses:
    uses = Uses()
    for each in _nested(code):
        uses.names.update(each.co_names)
        steps = [step for step in dis.get_instructions(each) if step.opname not in _PLUMBING]
        for place, step in enumerate(steps):
            following = steps[place + 1 : place + 9]
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                attributes = takewhile(lambda step: step.opname in _ATTRIBUTE, following)
                uses.globals.add((step.argval, *(attribute.argval for attribute in attributes)))
            elif step.opname == "IMPORT_NAME":
                uses.imports.add(("." * steps[place - 2].argval + step.argval, steps[place - 1].argval or ()))
            elif step.opname == "LOAD_CONST" and not _is_appended_to(steps[place - 1], following):
                uses.texts.update(_texts_in(step.argval))
            elif step.opname == "BUILD_STRING":
                uses.texts.update(_shapes(steps[max(place - 12, 0) : place]))
            if step.opname.startswith("LOAD_") and step.argval in ("__import__", "import_module"):
                if following[0].opname != "LOAD_CONST" or following[1].opname != "CALL":
                    raise Uncacheable("its code imports a module by a computed name")
                uses.imports.add((following[0].argval, ()))
    uses.globals |= {(name,) for text in uses.texts for name in re.findall(r"@(\w+)", text)}  # in pandas' `query`
    uses.texts |= {_FIELD.sub("*", text) for text in uses.texts if _FILE_NAME.search(text)}
    return uses


def _shapes(steps: list[dis.Instruction]) -> list[str]:
    """Globs for an f-string that ends as a file's name does. Which text opens it is not certain, so each may."""
    *others, last = (step.argval if step.opname == "LOAD_CONST" else None for step in steps)
    if not isinstance(last, str) or not _FILE_NAME.search(last):
        return []
    starts = [text for text in others if isinstance(text, str)]
    return [f"{start}*{last}" for start in starts or [""]]


def _is_appended_to(before: dis.Instruction, following: list[dis.Instruction]) -> bool:
    """As in `open("log.txt", "a")` or `Path("log.txt").open("a")`, which read nothing."""
    if before.argval == "Path" and [step.argval for step in following[:2]] == [1, "open"]:
        following = following[2:]
    elif before.argval != "open":
        return False
    return following[0].opname == "LOAD_CONST" and following[0].argval in ("a", "ab", "at")


def _texts_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _texts_in(item)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def spelled(constant: object) -> str:
    """Code without its file and lines, so that an edit above a function does not change it."""
    if isinstance(constant, CodeType):
        code = constant
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        return repr((code.co_code, code.co_exceptiontable, counts, names, spelled(code.co_consts)))
    if isinstance(constant, tuple):
        return f"({', '.join(map(spelled, constant))})"
    return f"{{{', '.join(sorted(map(spelled, constant)))}}}" if isinstance(constant, frozenset) else repr(constant)

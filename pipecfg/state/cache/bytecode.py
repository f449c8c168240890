"""Find what a function uses from its bytecode, which is what really runs, and not from a source file."""

import dis
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from types import CodeType

from pipecfg.state.cache.digests import Uncacheable

_ATTRIBUTE_OPS = ("LOAD_ATTR", "LOAD_METHOD")
_FILE_NAME = re.compile(r"\.[A-Za-z]\w{0,7}$")
_FORMAT_FIELD = re.compile(r"\{[^{}]*\}|%(\(\w+\))?\d*[sd]")
_IGNORED_OPS = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL")


@dataclass
class CodeUsage:
    globals: set[tuple[str, ...]] = field(default_factory=set)  # each with the attributes that are taken from it
    imports: set[tuple[str, tuple[str, ...]]] = field(default_factory=set)  # a module, and what is taken from it
    names: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)


def code_usage(code: CodeType) -> CodeUsage:
    """Return the globals, imports, names and strings that the code and its nested functions use."""
    usage = CodeUsage()
    for each in _code_objects(code):
        usage.names.update(each.co_names)
        instructions = [
            instruction for instruction in dis.get_instructions(each) if instruction.opname not in _IGNORED_OPS
        ]
        for index, instruction in enumerate(instructions):
            following = instructions[index + 1 : index + 9]
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                attributes = takewhile(lambda instruction: instruction.opname in _ATTRIBUTE_OPS, following)
                usage.globals.add((instruction.argval, *(attribute.argval for attribute in attributes)))
            elif instruction.opname == "IMPORT_NAME":
                usage.imports.add(
                    ("." * instructions[index - 2].argval + instruction.argval, instructions[index - 1].argval or ())
                )
            elif instruction.opname == "LOAD_CONST" and not _is_appended_to(instructions[index - 1], following):
                usage.texts.update(_strings_in(instruction.argval))
            elif instruction.opname == "BUILD_STRING":
                usage.texts.update(_fstring_globs(instructions[max(index - 12, 0) : index]))
            if instruction.opname.startswith("LOAD_") and instruction.argval in ("__import__", "import_module"):
                if following[0].opname != "LOAD_CONST" or following[1].opname != "CALL":
                    raise Uncacheable("its code imports a module by a computed name")
                usage.imports.add((following[0].argval, ()))
    usage.globals |= {(name,) for text in usage.texts for name in re.findall(r"@(\w+)", text)}  # in pandas' `query`
    usage.texts |= {_FORMAT_FIELD.sub("*", text) for text in usage.texts if _FILE_NAME.search(text)}
    return usage


def _fstring_globs(instructions: list[dis.Instruction]) -> list[str]:
    """Return globs for an f-string that ends like a file name. Any earlier constant may be its start."""
    *others, last = (instruction.argval if instruction.opname == "LOAD_CONST" else None for instruction in instructions)
    if not isinstance(last, str) or not _FILE_NAME.search(last):
        return []
    starts = [text for text in others if isinstance(text, str)]
    return [f"{start}*{last}" for start in starts or [""]]


def _is_appended_to(before: dis.Instruction, following: list[dis.Instruction]) -> bool:
    """Return whether a constant names a file that is only appended to, as in `open("log.txt", "a")`."""
    if before.argval == "Path" and [instruction.argval for instruction in following[:2]] == [1, "open"]:
        following = following[2:]
    elif before.argval != "open":
        return False
    return following[0].opname == "LOAD_CONST" and following[0].argval in ("a", "ab", "at")


def _strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _strings_in(item)


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def stable_repr(constant: object) -> str:
    """Return a repr that leaves out file names and lines, so that an edit above a function does not change it."""
    if isinstance(constant, CodeType):
        code = constant
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        return repr((code.co_code, code.co_exceptiontable, counts, names, stable_repr(code.co_consts)))
    if isinstance(constant, tuple):
        return f"({', '.join(map(stable_repr, constant))})"
    return f"{{{', '.join(sorted(map(stable_repr, constant)))}}}" if isinstance(constant, frozenset) else repr(constant)

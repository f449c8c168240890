"""Finds columns' types from the parts of a source, each of which a worker has learned on its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from pipecfg.io.inference.guess import TypeGuess

Key = TypeVar("Key")


def learn_in_parts(
    guesses: Mapping[Key, TypeGuess], learn: Callable[[dict[Key, TypeGuess]], Sequence[Mapping[Key, TypeGuess]]]
) -> dict[Key, TypeGuess]:
    """Return the guesses that fit all parts. `learn` takes some to start from, and returns each part's final ones."""
    found = dict(guesses)
    pending = {key: guess for key, guess in found.items() if not guess.is_text}
    while pending:
        parts = learn(pending)
        found |= {key: _merged([part[key] for part in parts]) for key in pending}
        # A spelling that one part has called for has not been held against the others.
        pending = {
            key: found[key]
            for key in pending
            if not (found[key].is_text or all(still_holds(part[key], found[key]) for part in parts))
        }
    return found


def still_holds(before: TypeGuess, after: TypeGuess) -> bool:
    """Return whether cells that fit the earlier guess fit the later one too."""
    return after.spelling == before.spelling and after.alternative in (before.alternative, None)


def _merged(guesses: Sequence[TypeGuess]) -> TypeGuess:
    spellings = [each for each in guesses[0].spellings if all(each in guess.spellings for guess in guesses)]
    pair = spellings[0], next(iter(guesses[0].alternatives(spellings)), None)
    values = (guess.ambiguous_value for guess in guesses if (guess.spellings[0], guess.alternative) == pair)
    return replace(
        guesses[0],
        spellings=tuple(spellings),
        alternative=pair[1],
        ambiguous_value=next(filter(None, values), None),
        unit=next((guess.unit for guess in guesses if guess.unit), ""),
    )

"""What the layers share."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sql:
    """SQL from a config, with the value of each `${}` kept apart, so that a value is never read as SQL.

    `values[i]` stands between `pieces[i]` and `pieces[i + 1]`, possibly inside quotes.
    """

    pieces: tuple[str, ...]
    values: tuple[object, ...] = ()

    def __str__(self) -> str:
        return "".join(f"{piece}{value}" for piece, value in zip(self.pieces, (*self.values, ""), strict=True))

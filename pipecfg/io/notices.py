"""Tells the user what a `read` has left out or assumed, as a note of the current step."""

from pipecfg.protocols import current_step


def report(message: str) -> None:
    if step := current_step.get():
        step.note(message)

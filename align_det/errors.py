"""Exceptions, and helpers that build their messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """An error whose message names the file, the cause and the remedy. The CLI prints it without a traceback."""


class TrainingInterrupted(KeyboardInterrupt):
    """Training was stopped by the signal `signum`."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum


def suggest_name(unknown_name: str, known_names: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that suggests the closest known name, or lists all of them if none is close."""
    names = sorted(known_names)
    matches = get_close_matches(unknown_name, names, n=1)
    return f"Did you mean {prefix}{matches[0]}?" if matches else f"The choices are: {', '.join(names)}."


def check_choice(setting: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        raise UserError(f"{setting} is {value!r}. Use one of: {', '.join(map(str, choices))}.")


def get_first_sentence(error: BaseException) -> str:
    return str(error).partition("\n")[0].partition(". ")[0]


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message, joined with the second if it ends in a colon."""
    first, *others = str(error).strip().splitlines() or [type(error).__name__]
    return f"{first} {others[0]}" if first.endswith(":") and others else first

"""Dataset problems. Readers collect them instead of raising, so that one run reports them all."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from align_det.errors import UserError
from align_det.utils.text import format_truncated_list

# Raised while parsing an entry whose value is missing, or has the wrong type or size.
PARSE_ERRORS = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)
_MAX_LISTED_PROBLEMS = 20


@dataclass(frozen=True)
class Problem:
    file: str
    cause: str  # includes the remedy if the problem is fatal
    repair: str | None = None  # the action taken, as the label of a count; None if the problem is fatal
    place: str = ""  # location in the file: a line or an entry
    count: int = 1  # number of affected images, files or boxes

    @property
    def is_fatal(self) -> bool:
        return self.repair is None

    def __str__(self) -> str:
        return f"{self.file}, {self.place}: {self.cause}" if self.place else f"{self.file}: {self.cause}"


class DataError(UserError):
    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        lines = [str(problem) for problem in self.problems[:_MAX_LISTED_PROBLEMS]]
        if len(self.problems) > 1:
            lines = [f"The dataset has {len(self.problems)} problems:", *(f"  {line}" for line in lines)]
        if len(self.problems) > _MAX_LISTED_PROBLEMS:
            lines.append("`align-det check` lists them all.")
        super().__init__("\n".join(lines))


def raise_if_fatal(problems: Iterable[Problem]) -> None:
    if fatal := [problem for problem in problems if problem.is_fatal]:
        raise DataError(fatal)


def describe_error(error: Exception) -> str:
    """Convert one of `PARSE_ERRORS` to the cause of a problem."""
    if isinstance(error, AttributeError | TypeError):
        return f"one of its values has the wrong type ({error})"
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


def summarize_repairs(problems: Iterable[Problem]) -> list[str]:
    """Return one line per repair type, with its total count and its first files."""
    groups: dict[str, list[Problem]] = {}
    for problem in problems:
        if problem.repair is not None:
            groups.setdefault(problem.repair, []).append(problem)
    return [
        f"{repair}: {sum(x.count for x in group)} ({format_truncated_list(dict.fromkeys(x.file for x in group), 2)})."
        for repair, group in groups.items()
    ]

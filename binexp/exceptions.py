"""Exception types, and helpers that format their messages."""

import difflib
from collections.abc import Iterable

MAX_LISTED_NAME_COUNT = 12


class InputError(ValueError):
    """The options or the input are invalid. Nothing has been trained or written."""


class InfeasibleConfigError(InputError):
    """A bit count or parameter budget is infeasible. A sweep skips such a configuration."""


class UnsupportedBitCountError(InfeasibleConfigError):
    """`method` does not support `bit_counts` bits from vectors of `dimension` floats."""

    def __init__(
        self,
        bit_counts: Iterable[int],
        supported: str,
        method: str = "this method",
        dimension: int | None = None,
    ) -> None:
        self.bit_counts = sorted(set(bit_counts))
        self.supported = supported  # such as "1 to 128 bits"
        self.method = method
        self.dimension = dimension
        super().__init__(self.bit_counts, supported, method, dimension)

    def __str__(self) -> str:
        *first, last = (f"{bit_count:,}" for bit_count in self.bit_counts)
        bit_counts = f"{', '.join(first)} or {last}" if first else last
        source = f" from {self.dimension:,} floats" if self.dimension else ""
        return (
            f"{self.method} does not support {bit_counts} bits{source}; "
            f"it supports {self.supported}"
        )


class LedgerError(OSError):
    """The ledger could not be written. Its existing records are intact."""


class ScoreMismatchError(RuntimeError):
    """A rebuilt run's score differs from the ledger's. Nothing has been written."""


class VerdictError(RuntimeError):
    """`best` ran with `strict`, and its verdict is not `confirmed`."""


class DivergenceError(ArithmeticError):
    """Training produced a prediction or a score that is not finite."""


def describe_error(error: BaseException) -> str:
    """Return the type and message of `error`, as the ledger records them."""
    return f"{type(error).__name__}: {error}"


def make_unknown_name_error(category: str, name: str, choices: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `choices`, suggesting the closest match."""
    choices_by_key = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(name.casefold(), choices_by_key, n=1, cutoff=0.5)
    if matches:
        hint = f"did you mean {choices_by_key[matches[0]]!r}?"
    else:
        hint = f"choose from {format_name_list(choices_by_key.values())}"
    return InputError(f"unknown {category} {name!r}; {hint}")


def format_name_list(names: Iterable[object]) -> str:
    """Join the first `MAX_LISTED_NAME_COUNT` of `names` with commas, and count the others."""
    texts = [str(name) for name in names]
    listed = ", ".join(texts[:MAX_LISTED_NAME_COUNT])
    omitted_count = len(texts) - MAX_LISTED_NAME_COUNT
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed

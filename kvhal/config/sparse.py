"""The value of the `sparse` setting."""

from dataclasses import dataclass

from kvhal.config import values
from kvhal.config.wording import named

LEAST_BUDGET_TOKENS = 128


@dataclass(frozen=True)
class Sparse:
    budget_tokens: int = 4096
    """How many tokens of its context a decode step reads."""

    def __str__(self) -> str:
        """The setting as JSON, the way that a variable gives it."""
        return f'{{"budget_tokens": {self.budget_tokens}}}'


def read_sparse(value: object) -> Sparse | None:
    """A map, or a switch for the default budget. Raises `ValueError` with the cause and the fix."""
    if isinstance(value, Sparse):
        return value
    if isinstance(value, int) or (isinstance(value, str) and "{" not in value):
        try:
            return Sparse() if values.word(value) not in values.NOTHING and values.switch(value) else None
        except ValueError:
            raise ValueError(f"it must be true, false or a map such as {Sparse()}") from None
    if not (given := values.mapping(value)):
        return None
    if others := [key for key in given if key != "budget_tokens"]:
        raise ValueError(f"it has no key {named(others[0])}; its one key is budget_tokens")
    return read_budget(given["budget_tokens"])


def read_budget(value: object) -> Sparse:
    try:
        if (tokens := values.token_count(value)) >= LEAST_BUDGET_TOKENS:
            return Sparse(tokens)
    except ValueError:
        pass
    raise ValueError(f"the budget must be a whole number of tokens from {LEAST_BUDGET_TOKENS} to 1048576")

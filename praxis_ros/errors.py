"""The one error type that means "the user can fix this"."""

from collections.abc import Iterator
from contextlib import contextmanager

from praxis_ros.credentials import without_secrets


class PraxisError(Exception):
    """A mistake in a user's input or set-up.

    The message names the cause and the fix. The command line prints it without a traceback and
    exits with status 2. Give `fix` separately where a caller, such as the doctor, shows it apart.
    Tokens and passwords are masked, so a message may quote any input.
    """

    def __init__(self, message: str, fix: str = "") -> None:
        message, fix = without_secrets(message), without_secrets(fix)
        super().__init__(with_fix(message, fix))
        self.message, self.fix = message, fix


def with_fix(message: str, fix: str) -> str:
    return f"{message}. {fix}" if fix else message


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the import of a package that only this extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PraxisError(
            f"this needs the package {error.name}",
            f'In a clone of praxis_ros, run: pip install ".[{extra}]"',
        ) from error

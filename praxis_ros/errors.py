"""The one error type that means "the user can fix this"."""


class PraxisError(Exception):
    """A mistake in a user's input or set-up.

    The message names the cause and the fix. The command line prints it without a traceback and
    exits with status 2.
    """

"""Errors that are the user's to fix. They are shown as one message, never as a traceback."""


class InputError(ValueError):
    """Bad input or usage. The message names the place, the cause and, where there is one, the fix."""


class LimitError(InputError):
    """Input past a stated limit."""

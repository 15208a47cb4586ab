"""The exception for invalid user input."""


class InputError(Exception):
    """Invalid input. The message names the cause and, where there is one, the fix."""

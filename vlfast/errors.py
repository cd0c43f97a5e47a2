"""The error that users can fix."""


class InputError(ValueError):
    """A bad file, setting or argument. The message names it and gives the remedy."""


def flag(setting: str) -> str:
    """How a message names a setting."""
    return "--" + setting.replace("_", "-")

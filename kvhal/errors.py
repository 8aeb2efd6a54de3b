"""The error that a user can mend."""


class SetupError(ValueError):
    """A setting, model or layout that cannot work. The message names the value, the cause and the fix."""

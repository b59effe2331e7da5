"""The one exception that users are meant to see."""


class PolarError(ValueError):
    """A request that cannot be met. The message names the cause, and the fix if there is one."""

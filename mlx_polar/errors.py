"""The one exception that users are meant to see."""

import textwrap


class PolarError(ValueError):
    """A request that cannot be met. The message names the cause, and the fix if there is one."""


def one_line(error: Exception) -> str:
    """Another library's message, cut to fit in one of ours."""
    return textwrap.shorten(str(error), 300, placeholder=" ...").rstrip(".")

"""Step in front of a module's calls without moving it in the model."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mlx.nn as nn

Handler = Callable[..., Any]
"""Takes the module's own bound method, then the call's arguments."""


@contextlib.contextmanager
def intercept(handlers: Iterable[tuple[nn.Module, Handler]]) -> Iterator[None]:
    """Send each module's `__call__` and `as_linear` to its handler, the latest handler first."""
    modules = []
    try:
        for module, handler in handlers:
            stack = vars(module).setdefault("_handlers", [])
            if not stack:
                own: type = type(module)
                object.__setattr__(module, "__class__", _intercepted(own))
            stack.append(handler)
            modules.append(module)
        yield
    finally:
        for module in modules:
            vars(module)["_handlers"].pop()
            if not vars(module)["_handlers"]:
                object.__setattr__(module, "__class__", type(module).__base__)


@functools.cache
def _intercepted(cls: type) -> type:
    def route(own: Callable) -> Callable:
        def method(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(own, module)
            for handler in vars(module)["_handlers"]:
                call = functools.partial(handler, call)
            return call(*args, **kwargs)

        return method

    names = [name for name in ("__call__", "as_linear") if name in dir(cls)]
    return type(cls.__name__, (cls,), {name: route(getattr(cls, name)) for name in names})


@contextlib.contextmanager
def replaced(attributes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """For a while, give each (owner, name) another value."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in attributes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield

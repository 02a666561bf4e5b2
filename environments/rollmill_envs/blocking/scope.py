"""The decimal context and the context variables that a suite's code set while it was loaded."""

import decimal
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")

_loading: ContextVar["Scope"] = ContextVar("loading")


def _decimal_variable() -> ContextVar[decimal.Context]:
    """Where `decimal` keeps its context, which it makes at first use."""
    probe = Context()
    probe.run(decimal.getcontext)
    return next(iter(probe))


_DECIMAL = _decimal_variable()


class Scope:
    __slots__ = ("_decimal", "_variables")

    def __init__(self, decimal_context: decimal.Context | None = None) -> None:
        self._decimal = decimal_context
        """None for the default."""
        self._variables: tuple[tuple[ContextVar[Any], Any], ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope, (self._decimal,)  # Context variables cannot be pickled.

    @staticmethod
    def current() -> "Scope":
        """That of the load under way, which takes in the rest of the file too. Otherwise the caller's decimals."""
        return _loading.get(None) or Scope(decimal.getcontext().copy())

    def copy(self) -> "Scope":
        other = Scope(self._decimal)
        other._variables = self._variables
        return other

    def load(self, work: Callable[[], T]) -> T:
        """Run `work` in this scope alone, and keep what it sets."""

        def run() -> T:
            self.apply()
            token = _loading.set(self)
            result = work()
            _loading.reset(token)
            self._variables = tuple(item for item in copy_context().items() if item[0] is not _DECIMAL)
            self._decimal = _DECIMAL.get(None)
            return result

        return Context().run(run)

    def apply(self) -> None:
        """Set it in the current context."""
        for variable, value in self._variables:
            variable.set(value)
        if self._decimal:
            decimal.setcontext(self._decimal.copy())  # A copy, since code changes it in place.
        elif _DECIMAL.get(None):  # Otherwise a live trial holds none until it needs one.
            decimal.setcontext(decimal.Context())

    def context(self) -> Context:
        """The caller's context with this scope on top, for one call."""
        context = copy_context()
        context.run(self.apply)
        return context

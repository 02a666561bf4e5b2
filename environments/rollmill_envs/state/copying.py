"""Private copies of objects that cannot be made read-only."""

import io
import pickle
from copy import deepcopy
from types import FunctionType
from typing import Any

from rollmill_envs.errors import InfrastructureError


def private_copy(value: Any) -> Any:
    try:
        # pandas' deep copy shares the lists and dicts in its cells.
        return pickle.loads(pickle.dumps(value)) if type(value).__module__.startswith("pandas") else deepcopy(value)
    except Exception as error:
        raise InfrastructureError(
            f"Each trial needs its own copy of a {type(value).__name__}, which cannot be copied: {error}. "
            "Keep connections, locks and iterators out of the state and of a task's metadata. "
            "Use Sqlite(path) or Suite(resources=) instead."
        ) from error


def is_exact_copy(value: Any, original: Any) -> bool:
    """Stricter than equality: Decimal("1.0") is not Decimal("1"). It may say no to a copy that is exact."""
    try:
        return _pickled(value) == _pickled(original)
    except Exception:
        return False


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # By identity, since local classes and lambdas have no name to go by.
        return (int, (id(value),)) if isinstance(value, type | FunctionType) and value is not int else NotImplemented


def _pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()

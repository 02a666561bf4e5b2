"""A tool's result as text and images. The model gets all of it, or the trial is an error."""

import json
import re
import sys
from collections.abc import Iterator, Mapping, MappingView, Sequence, Set
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import orjson
from pydantic_core import to_jsonable_python

from rollmill_envs.errors import ImageError, InfrastructureError
from rollmill_envs.images import Content, Image, shows_images
from rollmill_envs.state.overlay import Table
from rollmill_envs.state.values import FlatView

_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_SUBCLASS
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")
_images: ContextVar[list[Image]] = ContextVar("images")
"""Those met so far on the slow way, some of them inside pydantic's serializer."""


def result_content(result: Any) -> Content:
    """Text and images as they are, and anything else as JSON, followed by the images that it holds.

    An iterator in it may raise whatever its tool may.
    """
    if isinstance(result, str):
        return result
    try:
        return orjson.dumps(result, _unless_lazy, _OPTIONS).decode()
    except orjson.JSONEncodeError:
        pass
    result = list(result) if isinstance(result, Iterator) else result
    if shows_images(result):
        return result  # type: ignore[no-any-return]
    images: list[Image] = []
    collecting = _images.set(images)
    try:
        text = orjson.dumps(_as_json(result)).decode()
    except (RecursionError, orjson.JSONEncodeError) as error:
        raise _unwritable(result) from error
    finally:
        _images.reset(collecting)
    parts: list[str | Image] = [text]
    for image in images:
        parts += [f"[{image.label}]:", image]
    return parts if images else text


def _mention(image: Image) -> str:
    if (images := _images.get(None)) is None:
        raise TypeError  # ends the quick attempt
    if image not in images:
        images.append(image)
    return f"[{image.label}]"


def _unless_lazy(value: Any) -> Any:
    if isinstance(value, Iterator):  # It can be read only once, so not in an attempt that may fail.
        raise TypeError
    return _simpler(value)


def _as_json(value: Any) -> Any:
    """The slow way, for what orjson refuses: iterators, tuples as keys, long integers and lone surrogates."""
    if type(value) is int:
        return orjson.Fragment(str(value))
    if type(value) is str and _HALF_A_CHARACTER.search(value):
        return orjson.Fragment(json.dumps(value))
    if value is None or type(value) in (str, float, bool):
        return value
    if type(value) is list:
        return list(map(_as_json, value))
    if type(value) is dict:
        return {_key(key): _as_json(item) for key, item in value.items()}
    return _as_json(_simpler(value))


def _key(key: Any) -> str:
    plain = _as_json(key)
    return plain if isinstance(plain, str) else orjson.dumps(plain).decode()


def _simpler(value: Any) -> Any:
    """The same content, one step nearer to JSON."""
    if (contents := _contents(value)) is not value:
        return contents
    try:
        return to_jsonable_python(value, bytes_mode="base64", fallback=_unknown)
    except (ValueError, TypeError) as error:  # It holds itself, or its serializer failed.
        raise _unwritable(value) from error


def _contents(value: Any) -> Any:
    """What a container, a table or an array holds, as a plain dict or list. Anything else is given back."""
    if type(value) is Image:
        return _mention(value)
    if isinstance(value, FlatView):
        return dict(dict.items(value))
    if isinstance(value, Mapping):
        return dict(value.shared_items() if isinstance(value, Table) else value)
    if isinstance(value, list | tuple | Iterator | MappingView):
        return list(value)  # type: ignore[arg-type]
    if isinstance(value, Set):
        return sorted(value, key=repr)
    if pandas := sys.modules.get("pandas"):
        if value is pandas.NA or value is pandas.NaT:
            return None
        if isinstance(value, pandas.DataFrame | pandas.Series):
            return _cells(value, pandas)
        if isinstance(value, pandas.Period | pandas.Interval | pandas.api.extensions.ExtensionDtype):
            return str(value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.dtype):
        return str(value)
    if getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M"):  # `tolist` would give bare nanoseconds.
        value = value.astype(str)
    for method in ("to_dicts", "to_pylist", "tolist", "to_list"):  # polars, pyarrow, numpy
        if hasattr(type(value), method):
            return getattr(value, method)()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        names = value.keys() if hasattr(value, "keys") else ()  # A database's row. A join may repeat a name.
        return dict(zip(names, value, strict=True)) if 0 < len(set(names)) == len(value) else list(value)
    return value


def _cells(table: Any, pandas: ModuleType) -> Any:
    if isinstance(table, pandas.Series):
        return dict(table.items()) if table.index.is_unique else list(table.items())
    if table.index.names != [None] or not table.index.equals(pandas.RangeIndex(len(table))):
        table = table.reset_index(allow_duplicates=True)
    return table.to_dict("records") if table.columns.is_unique else [list(table.columns), *table.to_numpy(object)]


def _unknown(value: Any) -> Any:
    """For what pydantic has no form for, alone or in a field of a model. A plain object is its attributes."""
    if isinstance(value, Exception):
        return repr(value)
    if type(value).__module__.startswith(("PIL.", "matplotlib.figure")):
        raise ImageError(f"A tool's result holds a {type(value).__qualname__}. Save it as a PNG, and return an Image.")
    if (contents := _contents(value)) is not value:
        return contents
    if (state := object.__getstate__(value)) is None or callable(value) or isinstance(value, ModuleType):
        raise _unwritable(value)
    attributes: Any = (state[0] or {}) | state[1] if isinstance(state, tuple) else state
    if any(name.startswith("_") for name in attributes):  # they may hold what the model must not see
        if str(value) == object.__repr__(value):
            raise _unwritable(value)
        return str(value)
    return attributes


def _unwritable(value: Any) -> InfrastructureError:
    return InfrastructureError(
        f"A tool's result holds a {type(value).__qualname__} that cannot be written whole as JSON. "
        "Return text, or dicts and lists of plain values."
    )

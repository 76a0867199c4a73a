"""Turn labels, column names, options and arrays into JSON and numeric arrays, and back.

A node is a JSON scalar, an object of nodes, or a list ``[tag, *parts]``. Only the tags listed here
or in the `records` that a caller gives are understood, so nothing that a file says is ever imported
or called. The tags here mean the same in every format.
"""

from __future__ import annotations

import datetime as dt
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from sklearn import model_selection

Node: TypeAlias = Any  # as `json` reads and writes it
Fields: TypeAlias = dict[str, Any]

_INLINE = 64  # smaller arrays stay in the JSON, as a netCDF variable costs kilobytes


class UnknownTagError(ValueError):
    """A node has a tag that no table lists."""

    def __init__(self, tag: str) -> None:
        super().__init__(f"it holds a {tag!r}, which is not part of the format")
        self.tag = tag


class Record(NamedTuple):
    """How objects of exactly these `kinds` are saved as named fields, ``[tag, {...}]``."""

    kinds: tuple[type, ...]
    fields: Callable[[Any], Fields]
    rebuild: Callable[[Fields], Any]


class _Value(NamedTuple):
    """How instances of a type are saved as a sequence of parts, ``[tag, *parts]``."""

    kind: type
    parts: Callable[[Any], Iterable[Any]]
    rebuild: Callable[..., Any]


# Labels and column names, which may be anything hashable


def _as_text(kind: type, write: Callable[[Any], str], read: Callable[[str], Any]) -> _Value:
    return _Value(kind, lambda value: [write(value)], read)


def _container(kind: type) -> _Value:
    return _Value(kind, list, lambda *items: kind(items))


def _constant(value: object) -> _Value:
    return _Value(type(value), lambda _: [], lambda: value)


def _by_attributes(kind: type, *names: str) -> _Value:
    return _Value(kind, lambda value: [getattr(value, name) for name in names], kind)


def _zone(moment: Any) -> str | dt.timedelta | None:
    """Return a time zone's name or, without one, its offset."""
    name = getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)
    return name or moment.utcoffset()


def _tzinfo(zone: str | dt.timedelta | None) -> dt.tzinfo | None:
    if zone is None:
        return None
    return ZoneInfo(zone) if isinstance(zone, str) else dt.timezone(zone)


def _clock(kind: type[dt.datetime] | type[dt.time]) -> _Value:
    def rebuild(text: str, zone: Any, fold: int) -> dt.datetime | dt.time:
        return kind.fromisoformat(text).replace(tzinfo=_tzinfo(zone), fold=fold)

    return _Value(kind, lambda v: (v.replace(tzinfo=None).isoformat(), _zone(v), v.fold), rebuild)


def _timestamp(utc: np.datetime64, zone: Any) -> pd.Timestamp:
    stamp = pd.Timestamp(utc)
    return stamp if zone is None else stamp.tz_localize("UTC").tz_convert(_tzinfo(zone))


def _period(ordinal: int, frequency: str) -> pd.Period:
    return pd.Period(ordinal=ordinal, freq=frequency)


# Tables: options keyed by class or column, and the results of searches


def _column(values: pd.Series | pd.Index) -> tuple[np.ndarray, str | None]:
    is_text = isinstance(values.dtype, pd.StringDtype)
    return np.asarray(values), str(values.dtype) if is_text else None


def _dtype(values: np.ndarray, text: str | None) -> Any:
    """Without pandas 3's "str", text stays in an object column, where NaN is still NaN."""
    is_known = text and isinstance(pd.api.types.pandas_dtype(text), pd.StringDtype)
    return text if is_known else values.dtype


def _range_index(start: int, stop: int, step: int, name: Any) -> pd.RangeIndex:
    return pd.RangeIndex(start, stop, step, name=name)


def _index(values: np.ndarray, text: str | None, name: Any) -> pd.Index:
    return pd.Index(values, _dtype(values, text), name=name)


def _series(values: np.ndarray, text: str | None, index: pd.Index, name: Any) -> pd.Series:
    return pd.Series(values, index, _dtype(values, text), name)


def _frame(names: pd.Index, *columns: pd.Series) -> pd.DataFrame:
    return pd.concat(columns, axis=1).set_axis(names, axis=1)


# ``random_state``

_BIT_GENERATORS = "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"


def _bit_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError(f"it holds the unknown generator {state['bit_generator']!r}")
    bits = getattr(np.random, state["bit_generator"])(0)
    bits.state = state
    return bits


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    rng = np.random.RandomState(_bit_generator(state))
    rng.set_state(state)  # which also holds a spare normal draw
    return rng


# The first match counts, so subclasses come before their bases.
_VALUES = {
    "float": _as_text(float, repr, float),
    "complex": _by_attributes(complex, "real", "imag"),
    "bytes": _as_text(bytes, bytes.hex, bytes.fromhex),
    "decimal": _as_text(Decimal, str, Decimal),
    "fraction": _by_attributes(Fraction, "numerator", "denominator"),
    "uuid": _as_text(UUID, str, UUID),
    "list": _container(list),
    "tuple": _container(tuple),
    "set": _container(set),
    "frozenset": _container(frozenset),
    "range": _by_attributes(range, "start", "stop", "step"),
    "dict": _Value(Mapping, lambda value: value.items(), lambda *pairs: dict(pairs)),
    "NA": _constant(pd.NA),
    "NaT": _constant(pd.NaT),
    "Timestamp": _Value(pd.Timestamp, lambda v: (v.to_datetime64(), _zone(v)), _timestamp),
    "Timedelta": _Value(pd.Timedelta, lambda v: [v.to_timedelta64()], pd.Timedelta),
    "Period": _Value(pd.Period, lambda v: (v.ordinal, v.freqstr), _period),
    "Interval": _by_attributes(pd.Interval, "left", "right", "closed"),
    "datetime": _clock(dt.datetime),
    "time": _clock(dt.time),
    "date": _as_text(dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "timedelta": _by_attributes(dt.timedelta, "days", "seconds", "microseconds"),
    "RangeIndex": _Value(pd.RangeIndex, lambda v: (v.start, v.stop, v.step, v.name), _range_index),
    "Index": _Value(pd.Index, lambda v: (*_column(v), v.name), _index),
    "Series": _Value(pd.Series, lambda v: (*_column(v), v.index, v.name), _series),
    "DataFrame": _Value(pd.DataFrame, lambda v: (v.columns, *(c for _, c in v.items())), _frame),
    "BitGenerator": _Value(np.random.BitGenerator, lambda v: [v.state], _bit_generator),
    "Generator": _by_attributes(np.random.Generator, "bit_generator"),
    "RandomState": _Value(np.random.RandomState, lambda v: [v.get_state(False)], _random_state),
}


def _by_arguments(kind: type, *arguments: str) -> Record:
    """Save another library's object as the arguments of its constructor."""

    def fields(value: Any) -> Fields:
        apart = getattr(value, "cvargs", {})  # where a repeated splitter keeps n_splits
        names = arguments or inspect.signature(kind).parameters
        return {name: apart[name] if name in apart else getattr(value, name) for name in names}

    return Record((kind,), fields, lambda values: kind(**values))


_SPLITTERS = (
    *("KFold", "StratifiedKFold", "RepeatedKFold", "RepeatedStratifiedKFold", "LeaveOneOut"),
    *("ShuffleSplit", "StratifiedShuffleSplit", "PredefinedSplit", "TimeSeriesSplit"),
)
_FOREIGN_RECORDS = {name: _by_arguments(getattr(model_selection, name)) for name in _SPLITTERS}
_FOREIGN_RECORDS["SeedSequence"] = _by_arguments(  # older NumPy gives it no signature
    np.random.SeedSequence, "entropy", "spawn_key", "pool_size", "n_children_spawned"
)


class Encoder:
    """Encodes values, collecting their larger numeric arrays in `arrays`."""

    def __init__(self, records: Mapping[str, Record]) -> None:
        self.arrays: list[np.ndarray] = []
        self._records = _FOREIGN_RECORDS | dict(records)
        self._tags = {kind: tag for tag, record in self._records.items() for kind in record.kinds}
        self._seen: dict[int, tuple[np.ndarray, Node]] = {}  # holding an array keeps its id unique

    def encode(self, value: Any, where: str) -> Node:
        """Return the node for `value`; `where` names it in errors."""
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, np.generic):
            return ["scalar", self.encode(np.asarray(value), where)]
        if isinstance(value, np.ndarray):
            if id(value) not in self._seen:
                self._seen[id(value)] = value, self._array(value, where)
            return self._seen[id(value)][1]
        if kind is dict and all(type(key) is str for key in value):
            return {key: self.encode(item, f"{where}.{key}") for key, item in value.items()}
        if kind in self._tags:
            tag = self._tags[kind]
            return [tag, self.encode(self._records[tag].fields(value), where)]
        for tag, saved in _VALUES.items():
            if isinstance(value, saved.kind):
                return [tag, *(self.encode(part, where) for part in saved.parts(value))]
        if hasattr(value, "__array__"):
            return self.encode(np.asarray(value), where)
        raise TypeError(f"Cannot save {where}: the file format has no {kind.__name__}.")

    def _array(self, array: np.ndarray, where: str) -> Node:
        kind = array.dtype.kind
        if kind in "mM":
            return ["times", array.dtype.str, self.encode(array.astype(np.int64), where)]
        if kind == "f" and array.itemsize > np.dtype(np.float64).itemsize:
            array = array.astype(np.float64)  # as no portable format has long doubles
        # Sums run in memory order, so identical results need the axes laid out as they were.
        order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
        dtype, axes = "T" if kind == "T" else array.dtype.str, order.argsort().tolist()
        array = array.transpose(order)
        if kind not in "fiub" or array.size <= _INLINE:
            items = [self.encode(item, where) for item in array.ravel().tolist()]
            return ["items", dtype, axes, array.shape, items]
        stored = {"b1": np.int8, "f2": np.float32}.get(array.dtype.str[1:])  # which netCDF lacks
        self.arrays.append(np.ascontiguousarray(array, stored))
        return ["array", dtype, axes, len(self.arrays) - 1]


def decode(
    node: Node, read_array: Callable[[int], np.ndarray], records: Mapping[str, Record]
) -> Any:
    """Rebuild the value behind `node`, fetching numeric arrays by their number."""

    def inner(part: Node) -> Any:
        return decode(part, read_array, records)

    if isinstance(node, dict):
        return {key: inner(part) for key, part in node.items()}
    if not isinstance(node, list):
        return node
    tag, *parts = node
    if tag == "array":
        dtype, axes, number = parts
        return read_array(number).astype(dtype, copy=False).transpose(axes)
    if tag == "items":
        dtype, axes, shape, items = parts
        array = np.empty(len(items), dtype)
        for i, item in enumerate(items):  # one at a time, or NumPy would unpack tuples
            array[i] = inner(item)
        return array.reshape(shape).transpose(axes)
    if tag == "times":
        return inner(parts[1]).astype(parts[0])
    if tag == "scalar":
        return inner(parts[0])[()]
    if tag in _VALUES:
        return _VALUES[tag].rebuild(*map(inner, parts))
    record = records.get(tag) or _FOREIGN_RECORDS.get(tag)
    if record is None:
        raise UnknownTagError(tag)
    return record.rebuild(inner(parts[0]))

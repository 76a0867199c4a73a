"""Turn an estimator into JSON and numeric arrays, and back.

A node is a JSON scalar, or a list ``[tag, *parts]``. Only the tags listed here are understood, so
nothing that a file says is ever imported or called. Tags and field names are part of the format.
"""

import datetime as dt
import inspect
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from sklearn import model_selection

import bayesgda as bg
from bayesgda.core.arrays import Array
from bayesgda.core.moments import Moments
from bayesgda.core.structures import Structure
from bayesgda.inference.columns import Span
from bayesgda.inference.conjugate import Conjugate
from bayesgda.inference.diagnostics import Diagnostics
from bayesgda.inference.hierarchical import Hierarchical
from bayesgda.inference.learned import Recipe
from bayesgda.inference.posterior import Atoms, Posterior
from bayesgda.inference.prediction import Predictor
from bayesgda.inference.priors import UserPrior
from bayesgda.inference.structured import Structured
from bayesgda.inference.target import Chains

_INLINE = 64  # smaller arrays stay in the JSON, as a netCDF variable costs kilobytes


def _by_name(*kinds: type) -> dict[str, Any]:
    return {kind.__name__: kind for kind in kinds}


# Stored as all their attributes. A class that is renamed must keep its old tag here.
ESTIMATORS = _by_name(
    *(bg.GDA, bg.LDA, bg.QDA, bg.BayesianGDA, bg.BayesianLDA, bg.BayesianQDA),
    *(bg.GMM, bg.BayesianGMM, bg.GMMSearch, bg.GDASearch, bg.VariableSelector),
)
# Stored as their constructors' arguments, which leaves out anything cached.
_RECORDS = _by_name(
    *(bg.Mixture, Moments, Structure, Span, Predictor, Posterior, Atoms, Chains, Diagnostics),
    *(bg.NormalInverseWishart, bg.HierarchicalPrior, bg.LearnedPrior, UserPrior),
    *(bg.StructuredPrior, bg.VolumePrior, bg.ShapePrior, bg.OrientationPrior),
    *(Conjugate, Structured, Hierarchical, Recipe, np.random.SeedSequence),
    *(model_selection.KFold, model_selection.StratifiedKFold, model_selection.LeaveOneOut),
    *(model_selection.RepeatedKFold, model_selection.RepeatedStratifiedKFold),
    *(model_selection.ShuffleSplit, model_selection.StratifiedShuffleSplit),
    *(model_selection.PredefinedSplit, model_selection.TimeSeriesSplit),
)
_BITS = _by_name(
    np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64
)


def _bits(state: dict[str, Any]) -> Any:
    bits = _BITS[state["bit_generator"]](0)
    bits.state = state
    return bits


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    rng = np.random.RandomState(_bits(state))
    rng.set_state(state)  # which also holds a spare normal draw
    return rng


def _zone(moment: Any) -> str | dt.timedelta | None:
    """Return a time zone's name or, without one, its offset."""
    name = getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)
    return name or moment.utcoffset()


def _tzinfo(zone: str | dt.timedelta | None) -> dt.tzinfo | None:
    return None if zone is None else ZoneInfo(zone) if isinstance(zone, str) else dt.timezone(zone)


def _clock(kind: Any) -> tuple[type, Callable, Callable]:
    return (
        kind,
        lambda v: (v.replace(tzinfo=None).isoformat(), _zone(v), v.fold),
        lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=_tzinfo(zone), fold=fold),
    )


def _timestamp(utc: np.datetime64, zone: Any) -> pd.Timestamp:
    stamp = pd.Timestamp(utc)
    return stamp if zone is None else stamp.tz_localize("UTC").tz_convert(_tzinfo(zone))


def _column(values: pd.Series | pd.Index) -> tuple[Array, str | None]:
    is_text = isinstance(values.dtype, pd.StringDtype)
    return np.asarray(values), str(values.dtype) if is_text else None


def _dtype(values: Array, text: str | None) -> Any:
    """Without pandas 3's "str", text stays in an object column, where NaN is still NaN."""
    is_known = text and isinstance(pd.api.types.pandas_dtype(text), pd.StringDtype)
    return text if is_known else values.dtype


# tag: (type, its parts, how to rebuild it). The first match counts, so subclasses come first.
_VALUES: dict[str, tuple[Any, Callable, Callable]] = {
    "float": (float, lambda v: [repr(v)], float),
    "complex": (complex, lambda v: (v.real, v.imag), complex),
    "bytes": (bytes, lambda v: [v.hex()], bytes.fromhex),
    "decimal": (Decimal, lambda v: [str(v)], Decimal),
    "fraction": (Fraction, Fraction.as_integer_ratio, Fraction),
    "uuid": (UUID, lambda v: [str(v)], UUID),
    "list": (list, list, lambda *items: list(items)),
    "tuple": (tuple, list, lambda *items: items),
    "set": (set, list, lambda *items: set(items)),
    "frozenset": (frozenset, list, lambda *items: frozenset(items)),
    "range": (range, lambda v: (v.start, v.stop, v.step), range),
    "dict": (Mapping, lambda v: v.items(), lambda *pairs: dict(pairs)),
    "NA": (type(pd.NA), lambda _: (), lambda: pd.NA),
    "NaT": (type(pd.NaT), lambda _: (), lambda: pd.NaT),
    "Timestamp": (pd.Timestamp, lambda v: (v.to_datetime64(), _zone(v)), _timestamp),
    "Timedelta": (pd.Timedelta, lambda v: [v.to_timedelta64()], pd.Timedelta),
    "Period": (pd.Period, lambda v: (v.ordinal, v.freqstr), lambda n, f: pd.Period(None, f, n)),
    "Interval": (pd.Interval, lambda v: (v.left, v.right, v.closed), pd.Interval),
    "datetime": _clock(dt.datetime),
    "time": _clock(dt.time),
    "date": (dt.date, lambda v: [v.isoformat()], dt.date.fromisoformat),
    "timedelta": (dt.timedelta, lambda v: (v.days, v.seconds, v.microseconds), dt.timedelta),
    "RangeIndex": (pd.RangeIndex, lambda v: (v.start, v.stop, v.step, v.name), (
        lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name)
    )),
    "Index": (pd.Index, lambda v: (*_column(v), v.name), (
        lambda values, text, name: pd.Index(values, _dtype(values, text), name=name)
    )),
    "Series": (pd.Series, lambda v: (*_column(v), v.index, v.name), (
        lambda values, text, index, name: pd.Series(values, index, _dtype(values, text), name)
    )),
    "DataFrame": (pd.DataFrame, lambda v: (v.columns, *(column for _, column in v.items())), (
        lambda names, *columns: pd.concat(columns, axis=1).set_axis(names, axis=1)
    )),
    "BitGenerator": (np.random.BitGenerator, lambda v: [v.state], _bits),
    "Generator": (np.random.Generator, lambda v: [v.bit_generator], np.random.Generator),
    "RandomState": (np.random.RandomState, lambda v: [v.get_state(legacy=False)], _random_state),
}  # fmt: skip


def _constructor(kind: type) -> Callable:
    return bg.Mixture.from_factor if kind is bg.Mixture else kind


def _fields(value: Any) -> dict[str, Any]:
    kind = type(value)
    if kind in ESTIMATORS.values():
        return {
            name: field
            for name, field in vars(value).items()
            if not isinstance(getattr(kind, name, None), cached_property)
        }
    given = getattr(value, "cvargs", {})  # where a repeated splitter keeps n_splits
    names = inspect.signature(_constructor(kind)).parameters
    return {name: given[name] if name in given else getattr(value, name) for name in names}


def _without_function(prior: Any) -> UserPrior:
    """Stand in for a prior function, which is code and so is not saved."""
    prior = prior if isinstance(prior, UserPrior) else UserPrior(prior, 0, 0)
    name = prior.name or getattr(prior.function, "__name__", type(prior.function).__name__)
    return UserPrior(None, prior.n_components, prior.n_features, name)


class Encoder:
    """Encodes values, collecting their numeric arrays in `arrays`."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._seen: dict[int, tuple[Array, Any]] = {}  # holding each array keeps its id unique

    def encode(self, value: Any, where: str) -> Any:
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
        if kind is UserPrior or (callable(value) and where.endswith(".prior")):
            value, kind = _without_function(value), UserPrior
        for tag, listed in (ESTIMATORS | _RECORDS).items():
            if kind is listed:
                fields = _fields(value).items()
                return [tag, {name: self.encode(v, f"{where}.{name}") for name, v in fields}]
        # A record of ours that is missing from the list must not pass for a plain tuple.
        if not kind.__module__.startswith("bayesgda."):
            for tag, (listed, parts, _) in _VALUES.items():
                if isinstance(value, listed):
                    return [tag, *(self.encode(part, where) for part in parts(value))]
        if hasattr(value, "__array__"):
            return self.encode(np.asarray(value), where)
        raise TypeError(f"Cannot save {where}: the file format has no {kind.__name__}.")

    def _array(self, array: Array, where: str) -> list[Any]:
        kind = array.dtype.kind
        if kind in "mM":
            return ["times", array.dtype.str, self.encode(array.astype(np.int64), where)]
        if kind == "f" and array.itemsize > 8:  # no portable format has long doubles
            array = array.astype(np.float64)
        # Sums run in memory order, so identical results need the axes laid out as they were.
        order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
        head = ["T" if kind == "T" else array.dtype.str, order.argsort().tolist()]
        array = array.transpose(order)
        if kind not in "fiub" or array.size <= _INLINE:
            items = [self.encode(item, where) for item in array.ravel().tolist()]
            return ["items", *head, array.shape, items]
        stored = np.int8 if kind == "b" else np.float32 if array.dtype == "f2" else None
        self.arrays.append(np.ascontiguousarray(array, stored))
        return ["array", *head, len(self.arrays) - 1]


def decode(node: Any, read_array: Callable[[int], Array]) -> Any:
    """Rebuild the value behind `node`, fetching numeric arrays by their number."""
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
            array[i] = decode(item, read_array)
        return array.reshape(shape).transpose(axes)
    if tag == "times":
        return decode(parts[1], read_array).astype(parts[0])
    if tag == "scalar":
        return decode(parts[0], read_array)[()]
    if tag in _VALUES:
        return _VALUES[tag][2](*(decode(part, read_array) for part in parts))
    if tag not in ESTIMATORS | _RECORDS:
        raise ValueError(f"it holds a {tag!r}, which is not part of the format")
    fields = {name: decode(field, read_array) for name, field in parts[0].items()}
    if tag in _RECORDS:
        return _constructor(_RECORDS[tag])(**fields)
    estimator = ESTIMATORS[tag]()  # options newer than the file keep their defaults
    vars(estimator).update(fields)
    return estimator

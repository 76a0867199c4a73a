"""Save an estimator to one netCDF file, and load it without running any code from it."""

from __future__ import annotations

import io
import json
import os
import uuid
from functools import cache
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np

from bayesgda.backend.arrays import Array
from bayesgda.estimators.base import Estimator
from bayesgda.io import format_1
from bayesgda.io.distributions import PRIOR_TAG
from bayesgda.io.estimators import ESTIMATORS, records
from bayesgda.io.values import Encoder, UnknownTagError, decode
from bayesgda.version import __version__

FORMAT_VERSION = 2
_READERS = {1: format_1.records, 2: records}  # what each version's tags stand for
_SIGNATURE = b"\x89HDF\r\n\x1a\n"  # how every netCDF-4 file begins
_PERMISSIONS = 0o777


def save(estimator: Estimator, path: str | os.PathLike[str]) -> None:
    """Write an estimator, fitted or not, to a netCDF-4 file.

    The file appears whole or not at all: if writing fails, an earlier file is left as it was.
    It holds data only, so of a prior written as a function just the name is kept. Such a fit
    still predicts and reports once loaded, but needs ``set_params(prior=...)`` to be refitted.

    Parameters
    ----------
    estimator : any estimator, search or selector of this package
    path : str or path-like
        A leading ``~`` is the home folder.

    Raises
    ------
    OSError
        If the file cannot be written, as when the disk is full.
    TypeError
        If a label or an option is an instance of a class that the format lacks. It has the
        built-in numbers, text and containers, dates and times, and NumPy's and pandas' scalars.

    Examples
    --------
    >>> import bayesgda as bg, pathlib, tempfile
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     bg.save(bg.QDA().fit(X, y), path := pathlib.Path(folder, "fit.nc"))
    ...     bg.load(path).score(X, y)
    0.98
    """
    name = type(estimator).__name__
    if type(estimator) not in ESTIMATORS.values():
        raise TypeError(f"save(estimator, path) takes one of {', '.join(ESTIMATORS)}; got {name}.")
    encoder = Encoder(records())
    tree = json.dumps(encoder.encode(estimator, name), allow_nan=False, separators=(",", ":"))
    # In memory first, as HDF5 ends the process when a write fails.
    image = io.BytesIO()
    with h5netcdf.File(image, "w") as file:
        file.attrs["format"] = "bayesgda"
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["written_by"] = __version__
        file.attrs["estimator"] = name
        _write(file, "tree", np.frombuffer(tree.encode(), np.uint8))
        for number, array in enumerate(encoder.arrays):
            _write(file, f"array_{number}", array)
    try:
        _replace(Path(os.path.realpath(os.path.expanduser(path))), image.getbuffer())
    except OSError as error:  # which would name the draft
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


def _replace(target: Path, content: memoryview) -> None:
    """Write a file whole or not at all."""
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")  # renaming is atomic within a folder
    try:
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode & _PERMISSIONS)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _write(file: h5netcdf.File, name: str, array: Array) -> None:
    dimensions = [f"axis{axis}_{size}" for axis, size in enumerate(array.shape)]
    for dimension, size in zip(dimensions, array.shape, strict=True):
        if dimension not in file.dimensions:
            file.dimensions[dimension] = size
    file.create_variable(name, dimensions, data=array, fletcher32=True)


def load(path: str | os.PathLike[str]) -> Any:
    """Read an estimator written by `save`; its predictions and draws are the original's.

    Nothing is unpickled, and nothing named in the file is imported.

    Parameters
    ----------
    path : str or path-like
        A leading ``~`` is the home folder.

    Raises
    ------
    ValueError
        If the file is truncated or damaged, was not written by `save`, or has a newer format.
    """
    with open(os.path.expanduser(path), "rb") as stream:
        try:
            if not _SIGNATURE.startswith(stream.read(len(_SIGNATURE))):
                raise _Refusal(_FOREIGN)
            with h5netcdf.File(stream, "r") as file:
                return _read(file)
        except _Refusal as refusal:
            raise ValueError(f"{os.fspath(path)!r} {refusal}.") from None
        except MemoryError:
            raise
        except Exception as error:  # damage can surface as nearly any error, in HDF5 or here
            raise ValueError(f"{os.fspath(path)!r} is truncated or damaged: {error}.") from error


class _Refusal(Exception):
    """The file may be sound, but is not for this reader."""


_FOREIGN = "was not written by bayesgda.save"


def _read(file: h5netcdf.File) -> Any:
    if str(file.attrs.get("format")) != "bayesgda":
        raise _Refusal(_FOREIGN)
    if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
        raise _Refusal(
            f"has the newer format {version}, from bayesgda {file.attrs.get('written_by')}; this"
            f" is {__version__}, which reads up to format {FORMAT_VERSION}. Upgrade it"
        )
    tree = json.loads(file["tree"][...].tobytes())
    read_array = cache(lambda number: file[f"array_{number}"][...])
    try:
        estimator = decode(tree, read_array, _READERS[version]())
    except UnknownTagError as error:
        if not error.tag.startswith(PRIOR_TAG):
            raise
        name = error.tag.removeprefix(PRIOR_TAG)
        raise _Refusal(f"has the prior {name!r}; import the code that defines it first") from None
    if type(estimator) not in ESTIMATORS.values():
        raise ValueError("it holds no estimator")
    return estimator

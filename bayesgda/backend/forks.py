"""Refuse compiled code in a forked process, where it would wait for ever on JAX's lost threads."""

import os

_jax_process: int | None = None  # where JAX's threads run, if they did before some fork


def _note_jax_process() -> None:
    # JAX has no public way to ask. Here, a change to it could cost this check but not a fit.
    from jax._src.xla_bridge import backends_are_initialized

    global _jax_process
    if _jax_process is None and backends_are_initialized():
        _jax_process = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_jax_process)


def require_unforked() -> None:
    """Raise if this process was forked from one in which JAX had started."""
    if _jax_process not in (None, os.getpid()):
        raise RuntimeError(
            "This process was forked after JAX had started, and JAX cannot run in it. Start"
            ' workers with multiprocessing.get_context("spawn"), or with joblib.'
        )

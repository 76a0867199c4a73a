"""Locks on what other libraries keep once for the whole process."""

import os
import threading

BLAS_LOCK = threading.RLock()

# Python gives a thread a half-imported package if two begin at different modules of it. So each
# import that is put off, of NumPyro, ArviZ or Matplotlib, takes this.
IMPORT_LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):  # a child must not inherit a lock from a thread that it lacks
    for _lock in BLAS_LOCK, IMPORT_LOCK:
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )

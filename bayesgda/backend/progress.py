"""A progress bar that appears only when there is a wait."""

from typing import Any

_DELAY = 5  # seconds


def progress_bar(total: int | None, description: str, unit: str) -> Any:
    """Return a bar that shows after a delay and clears when done; TQDM_DISABLE=1 hides it."""
    from tqdm import tqdm

    return tqdm(total=total, desc=description, unit=unit, delay=_DELAY, leave=False)

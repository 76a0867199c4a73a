"""A progress bar that appears only when there is a wait."""

from typing import Any


def progress_bar(total: int | None, description: str, unit: str) -> Any:
    """Return a bar that shows after five seconds and clears when done; TQDM_DISABLE=1 hides it."""
    from tqdm import tqdm

    return tqdm(total=total, desc=description, unit=unit, delay=5, leave=False)

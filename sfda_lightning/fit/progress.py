"""Progress bars for passes that run outside Lightning's loops."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from lightning import Trainer
from tqdm.auto import tqdm

T = TypeVar("T")


def track(items: Iterable[T], total: int, description: str, trainer: Trainer) -> Iterator[T]:
    """Yield `items` under a bar that looks like the Trainer's, and shows only where the Trainer's does."""
    bar = trainer.progress_bar_callback
    shown = bar is not None and trainer.is_global_zero and getattr(bar, "is_enabled", True)
    rich = getattr(bar, "progress", None)
    if shown and rich is not None and rich.live.is_started:
        task = rich.add_task(description, total=total)
        yield from rich.track(items, total=total, task_id=task)
        rich.remove_task(task)
    else:
        yield from tqdm(items, desc=description, total=total, leave=False, disable=not shown)

"""`run --report`: each loader's explain() and stats(), printed at exit."""

import atexit
import sys
import weakref
from typing import Any

from ..engine.history import History
from ..settings import Settings


class Report:
    """Keeps only the text of a loader that is gone, so that its dataset and cache are freed."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._writers: list[weakref.finalize[Any, Any]] = []
        self._known: weakref.WeakSet[History] = weakref.WeakSet()
        atexit.register(self._print)

    def add(self, loader: Any, settings: Settings, history: History) -> None:
        if history not in self._known:
            self._known.add(history)
            title = f"{type(loader).__name__} of {type(settings.dataset).__name__}"
            self._texts.append(f"threadloader: loader {len(self._texts) + 1}, {title}")
            number = len(self._texts) - 1
            self._writers.append(weakref.finalize(loader, self._write, number, settings, history))

    def _write(self, number: int, settings: Settings, history: History) -> None:
        self._texts[number] += f"\n{history.explain(settings)}\n{history.stats(settings)}"

    def _print(self) -> None:
        for write in self._writers:
            write()
        print("\n\n".join(self._texts) or "threadloader: no loader ran on threads", file=sys.stderr)

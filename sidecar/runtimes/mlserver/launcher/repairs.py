"""Works around two faults in libraries. Neither has a public way to do it."""

import importlib
import multiprocessing
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from mlserver.context import model_name_var

_LONGEST_WRITE_S = 3.0


class _ClassesByCopy(WeakValueDictionary):  # type: ignore[type-arg]
    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault((model_name_var.get(""), key), default)


def keep_pickled_classes_apart() -> None:
    """cloudpickle gives a notebook's class one id in every version that the notebook saves. It
    would load a second version by overwriting the methods of the first, which is serving."""
    with suppress(ImportError):
        library: Any = importlib.import_module("cloudpickle.cloudpickle")
        library._DYNAMIC_CLASS_TRACKER_BY_ID = _ClassesByCopy()


def free_the_replies_lock() -> None:
    """All workers share one lock for their replies. One that is killed as it holds the lock would
    silence the others, and its own replacement, for ever."""
    if replies := getattr(multiprocessing.current_process(), "_responses", None):
        replies._wlock.acquire(timeout=_LONGEST_WRITE_S)
        replies._wlock.release()

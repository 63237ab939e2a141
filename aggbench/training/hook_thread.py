"""The thread on which attached models are aggregated, and the order of their buckets."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

from torch import Tensor

from aggbench import torch_private

Job = Callable[[], None]


#: Each hook lists its model's parameters here.
parameters = WeakKeyDictionary[object, list[Tensor]]()


class _Turns:
    """A model's buckets come in one order on all ranks, but two models' may interleave differently.

    So within a backward pass the models take turns, from the one that was attached last.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "aggbench-hook")
        self._backward: int | None = None
        # For each model whose turn has not ended, the jobs that wait. None follows its last.
        self._held: dict[object, list[Job | None]] = {}
        self._lock = threading.RLock()

    def submit(self, model: object, job: Job, is_last: bool) -> None:
        with self._lock:
            backward = torch_private.backward_pass() if len(parameters) > 1 else None
            if backward != self._backward:
                self._release()
                self._backward = backward
                if backward is not None:
                    self._begin()
            self._held.setdefault(model, []).extend([job, None] if is_last else [job])
            for each, jobs in list(self._held.items()):
                has_ended = None in jobs or backward is None
                self._submit(jobs)
                if not has_ended:
                    break
                del self._held[each]

    def _begin(self) -> None:
        for model, own in reversed(list(parameters.items())):
            if any(map(torch_private.will_get_gradient, own)):
                self._held[model] = []
        torch_private.after_backward_pass(self._release)

    def _release(self) -> None:
        """Nothing more can come in this pass, and DDP is about to wait."""
        with self._lock:
            for jobs in self._held.values():
                self._submit(jobs)
            self._held, self._backward = {}, None

    def _submit(self, jobs: list[Job | None]) -> None:
        for job in filter(None, jobs):
            self._thread.submit(job)
        jobs.clear()


_turns = WeakKeyDictionary[threading.Thread, _Turns]()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turns.clear)


def turns(on_host: bool) -> _Turns:
    """Threads that train at once must not wait for each other, so each has its own.

    A GPU's backward pass runs in threads of torch's, which all share the main thread's.
    """
    thread = threading.current_thread() if on_host else threading.main_thread()
    return _turns.get(thread) or _turns.setdefault(thread, _Turns())

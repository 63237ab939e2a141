"""An exchange that has been started, and is run from one `yield` to the next."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from aggbench import torch_private
from aggbench.errors import InputError
from aggbench.packing.layout import Pack

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

#: The bucket that this thread is working on, for `_agg`, which is not handed one.
running: ContextVar["Bucket | None"] = ContextVar("running", default=None)

_rounds_by_path = WeakKeyDictionary[Pack, dict[str, int]]()


def _handles(yielded: Any) -> list[Any]:
    handles = [*yielded] if isinstance(yielded, list | tuple) else [yielded]
    for handle in handles:
        if handle is not None and not hasattr(handle, "wait"):
            is_generator = isinstance(handle, Generator)
            remedy = "write yield from" if is_generator else "pass async_op=True to get one"
            raise InputError(
                f"a strategy gave a {type(handle).__name__} to wait for, which is not the handle "
                f"of a collective: {remedy}"
            )
    return handles


class PendingExchange:
    """The constructor runs it to its first handle."""

    def __init__(self, bucket: "Bucket", steps: Iterator[Any]) -> None:
        self._bucket, self._steps, self._rounds = bucket, steps, 0
        self._resume()

    def _resume(self) -> None:
        """Run on to the next handle. A blocking collective gives None, which is not one."""
        self.waiting_for: list[Any] | None = None
        token = running.set(self._bucket)
        try:
            for yielded in self._steps:
                if yielded is not None:
                    self.waiting_for = _handles(yielded)
                    break
        finally:
            running.reset(token)

    def _advance(self) -> None:
        for handle in self.waiting_for or ():
            if handle is not None:
                handle.wait()
        self._rounds += 1
        self._resume()

    def finish(self) -> None:
        while self.waiting_for is not None:
            self._advance()


class DeferredExchange(PendingExchange):
    """One that ends in a later call. Its rounds share the calls until then equally.

    How many rounds it has is known from the last time, so no step depends on timing.
    """

    def __init__(self, bucket: "Bucket", steps: Iterator[Any], calls: int) -> None:
        super().__init__(bucket, steps)
        self._start, self.due = bucket._call.index, bucket._call.index + calls
        self._known = _rounds_by_path.setdefault(bucket._pack, {})
        self._is_lost = False
        self._path = bucket._child.path if bucket._child else ""

    def catch_up(self, call: float) -> None:
        """Start the rounds whose time has come, in a call before it is due."""
        ended = self._known.get(self._path, 0) * (call - self._start) // (self.due - self._start)
        while self.waiting_for is not None and self._rounds < ended:
            self._advance()

    def require_group(self) -> None:
        """What has arrived can still be decoded. A further round would find no other rank."""
        group = self._bucket.group
        if not self._is_lost and group.size() > 1 and group not in torch_private.all_groups():
            self._is_lost = True
            with suppress(dist.DistBackendError), torch.no_grad():
                self._advance()
                self._is_lost = self.waiting_for is not None
        if self._is_lost:
            raise InputError(
                "an exchange is in flight, and its process group was destroyed: call state_dict() "
                "before destroy_process_group()"
            )

    def finish(self) -> None:
        super().finish()
        self._known[self._path] = self._rounds

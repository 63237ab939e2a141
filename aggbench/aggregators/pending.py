"""An exchange that has been started, and is run from one `yield` to the next."""

from collections.abc import Generator, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from aggbench.errors import InputError

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

#: The bucket that this thread is working on, for `_agg`, which is not handed one.
running: ContextVar["Bucket | None"] = ContextVar("running", default=None)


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
    """The constructor runs it to its first handle. A deferred one ends in the call `due`."""

    def __init__(self, bucket: "Bucket", steps: Iterator[Any], due: int = 0) -> None:
        self._bucket, self._steps, self.due = bucket, steps, due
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

    def finish(self) -> None:
        while self.waiting_for is not None:
            for handle in self.waiting_for:
                if handle is not None:
                    handle.wait()
            self._resume()

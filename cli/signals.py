"""Ending on a scheduler's SIGTERM or a closed terminal's SIGHUP as on Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def _terminate(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_DFL)  # A second one does not wait for the clean-up.
    raise Terminated(number)


@contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, stays so."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    undo.callback(signal.signal, number, signal.signal(number, _terminate))
        yield

"""Ending cleanly on Ctrl-C, on a scheduler's SIGTERM, and on a closed terminal's SIGHUP."""

import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType


class Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, frame: FrameType | None) -> None:
    """While torch is being imported it can swallow an exception, and there is nothing to save."""
    for caller, _ in traceback.walk_stack(frame):
        if (caller.f_globals.get("__name__"), caller.f_code.co_name) == ("torch", "<module>"):
            os.write(2, b"Interrupted.\n")
            os._exit(128 + number)
    raise KeyboardInterrupt


def _terminate(number: int, _: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)  # A second one does not wait for the clean-up.
    raise Terminated(number)


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None], *numbers: int) -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, stays so."""
    with ExitStack() as undo:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


def interruptible_imports() -> AbstractContextManager[None]:
    return _handling(_interrupt, signal.SIGINT)


def termination_as_interrupt() -> AbstractContextManager[None]:
    return _handling(_terminate, signal.SIGTERM, signal.SIGHUP)

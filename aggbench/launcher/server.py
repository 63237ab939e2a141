"""The server that local ranks fork from. This imports no torch, so both can import it at once."""

import multiprocessing
import signal
import sys
from multiprocessing import forkserver, resource_tracker
from typing import Any

#: What the server has imported.
PRELOAD = ["aggbench.launcher.preload"]


def start() -> Any:
    """The context whose processes are ranks. It does not wait for the server's imports."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    # Ranks fork from a server that has imported torch, and so start in a tenth of a second.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    # The server inherits the mask, which holds Ctrl-C back until `preload` is ready for it.
    resource_tracker.ensure_running()  # It would lift the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return context

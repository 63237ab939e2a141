"""A clock for deadlines that stands still while the process is suspended.

Ctrl-Z, `scontrol suspend` and `docker pause` stop all ranks at once, which is not a hang. The last
sends no signal, so a thread looks at the time, and takes a gap for a suspension.
"""

import threading
import time

_TICK_S, _GAP_S = 0.5, 2.0

_lock = threading.Lock()
_last_seen: float | None = None
_suspended_s = 0.0


def now() -> float:
    """Like `time.monotonic`, without the suspensions since the first call."""
    global _last_seen, _suspended_s
    with _lock:
        seen = time.monotonic()
        if _last_seen is None:
            threading.Thread(target=_tick, name="aggbench-clock", daemon=True).start()
        elif seen - _last_seen > _GAP_S:
            _suspended_s += seen - _last_seen
        _last_seen = seen
        return seen - _suspended_s


def suspended_s() -> float:
    """The time that `now` has left out so far."""
    now()
    return _suspended_s


def _tick() -> None:
    while True:
        time.sleep(_TICK_S)
        now()

"""Hosts on one Linux machine: network namespaces on a bridge, with links of a set bandwidth.

All of it lives inside `unshare`, so it needs no root and never touches the machine's interfaces.
"""

import fcntl
import multiprocessing
import os
import select
import shutil
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
_INSIDE = "AGGBENCH_IN_NAMESPACE"
_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"
_TUNSETIFF, _IFF_TAP_NO_PI = 0x400454CA, 0x1002


def _sh(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True, env=os.environ | {"PATH": _PATH})


def obstacle() -> str | None:
    """Why there can be no such hosts here, if there cannot."""
    if missing := [name for name in ("unshare", "ip", "tc") if not shutil.which(name, path=_PATH)]:
        return f"{' and '.join(missing)} not found: install util-linux and iproute2"
    trial = (
        "mount -t tmpfs none /run; ip netns add a; ip link add br0 type bridge; "
        "ip link add v0 type veth peer name v1; tc qdisc add dev v0 root tbf rate 1gbit burst 1m "
        "limit 1m; ip tuntap add t0 mode tap"
    )
    environment = os.environ | {"PATH": _PATH}
    done = subprocess.run(
        [*_UNSHARE, "sh", "-ec", trial], capture_output=True, text=True, env=environment
    )
    return f"namespaces are not allowed here: {done.stderr.strip()}" if done.returncode else None


def enter() -> None:
    """Start this program again in namespaces of its own, unless it is there already."""
    if _INSIDE not in os.environ:
        environment = os.environ | {_INSIDE: "1", "PATH": _PATH}
        os.execvpe("unshare", [*_UNSHARE, sys.executable, *sys.orig_argv[1:]], environment)
    _sh("mount -t tmpfs none /run; ip link set lo up")


def _open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH", name.encode(), _IFF_TAP_NO_PI))
    return tap


def _relay(cables: list[tuple[int, int]], latency_s: float) -> None:
    """Carry frames between each host's tap and the bridge's, holding those that leave a host.

    This stands in for netem, which many kernels lack.
    """
    ups, downs = dict(cables), {bridge: host for host, bridge in cables}
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        patience_s = max(0, held[0][0] - time.monotonic()) if held else None
        for tap in select.select([*ups, *downs], [], [], patience_s)[0]:
            with suppress(BlockingIOError):
                while frame := os.read(tap, 2048):
                    if tap in ups:
                        held.append((time.monotonic() + latency_s, ups[tap], frame))
                    else:
                        os.write(downs[tap], frame)
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


@contextmanager
def hosts(count: int, bits_per_s: float, latency_s: float = 0.0) -> Iterator[None]:
    """The hosts `h0`, `h1`, … at 10.0.0.1 and on. Each has a full-duplex link to the bridge."""
    # A burst goes at no cost in time, so it is no larger than two frames and the timer need.
    burst_bytes = max(3100, round(bits_per_s / 8 * 250e-6))
    shape = f"root tbf rate {bits_per_s:.0f}bit burst {burst_bytes} latency 200ms"
    with ExitStack() as stack:
        _sh("ip link add br0 type bridge; ip link set br0 up")
        stack.callback(_sh, "ip link delete br0")
        cables = []
        for i in range(count):
            _sh(f"ip netns add h{i}")
            stack.callback(_sh, f"ip netns delete h{i}")
            if latency_s:
                cables.append((_open_tap("eth0"), _open_tap(f"v{i}")))
                for tap in cables[-1]:
                    stack.callback(os.close, tap)
                _sh(f"ip link set eth0 netns h{i}")
            else:
                _sh(f"ip link add v{i} type veth peer name eth0 netns h{i}")
                stack.callback(_sh, f"ip link delete v{i}")
            _sh(
                f"ip link set v{i} master br0 up; tc qdisc add dev v{i} {shape}; "
                f"ip -n h{i} address add 10.0.0.{i + 1}/24 dev eth0; ip -n h{i} link set eth0 up; "
                f"ip -n h{i} link set lo up; tc -n h{i} qdisc add dev eth0 {shape}"
            )
        if cables:
            relay = multiprocessing.get_context("fork").Process(
                target=_relay, args=(cables, latency_s), daemon=True
            )
            relay.start()
            stack.callback(relay.join)
            stack.callback(relay.kill)
        yield


def torchrun(
    host: int,
    count: int,
    arguments: list[str],
    ranks_per_host: int = 1,
    program: tuple[str, ...] = ("-m", "aggbench"),
) -> list[str]:
    """The command that runs a program on one of the hosts."""
    place = [f"--nnodes={count}", f"--node-rank={host}", "--master-addr=10.0.0.1"]
    ranks = f"--nproc-per-node={ranks_per_host}"
    launcher = [sys.executable, "-m", "torch.distributed.run", *place, ranks]
    # Ranks that can see each other's processes would share memory, and spare the network.
    apart = ["unshare", "--pid", "--kill-child", "--mount-proc"] * (ranks_per_host > 1)
    inside = ["nsenter", f"--net=/run/netns/h{host}", *apart]
    return [*inside, *launcher, *program, *arguments]

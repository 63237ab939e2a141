"""Hosts on one Linux machine: network namespaces on a bridge, with links of a set bandwidth.

All of it lives inside `unshare`, so it needs no root and never touches the machine's interfaces.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
_INSIDE = "AGGBENCH_IN_NAMESPACE"
_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"


def _sh(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True, env=os.environ | {"PATH": _PATH})


def obstacle() -> str | None:
    """Why there can be no such hosts here, if there cannot."""
    if missing := [name for name in ("unshare", "ip", "tc") if not shutil.which(name, path=_PATH)]:
        return f"{' and '.join(missing)} not found: install util-linux and iproute2"
    trial = (
        "mount -t tmpfs none /run; ip netns add a; ip link add br0 type bridge; "
        "ip link add v0 type veth peer name v1; tc qdisc add dev v0 root tbf rate 1gbit burst 1m "
        "limit 1m"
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


@contextmanager
def hosts(count: int, bits_per_s: float) -> Iterator[None]:
    """The hosts `h0`, `h1`, … at 10.0.0.1 and on. Each has a full-duplex link to the bridge."""
    # A burst of a millisecond is too small to hide a message, and large enough for the timer.
    shape = f"root tbf rate {bits_per_s:.0f}bit burst {bits_per_s / 8000:.0f} latency 200ms"
    _sh("ip link add br0 type bridge; ip link set br0 up")
    for i in range(count):
        _sh(
            f"ip netns add h{i}; ip link add v{i} type veth peer name eth0 netns h{i}; "
            f"ip link set v{i} master br0 up; tc qdisc add dev v{i} {shape}; "
            f"ip -n h{i} address add 10.0.0.{i + 1}/24 dev eth0; ip -n h{i} link set eth0 up; "
            f"ip -n h{i} link set lo up; tc -n h{i} qdisc add dev eth0 {shape}"
        )
    try:
        yield
    finally:
        _sh("".join(f"ip link delete v{i}; ip netns delete h{i}; " for i in range(count)))
        _sh("ip link delete br0")


def torchrun(host: int, count: int, arguments: list[str]) -> list[str]:
    """The command that runs `aggbench` on one of the hosts."""
    place = [f"--nnodes={count}", f"--node-rank={host}", "--master-addr=10.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *place, "--nproc-per-node=1"]
    return ["nsenter", f"--net=/run/netns/h{host}", *launcher, "-m", "aggbench", *arguments]

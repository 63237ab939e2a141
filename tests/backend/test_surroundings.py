"""What the ranks expose to other users, and how they fare where something is missing."""

import os
import stat
from pathlib import Path

import numba
import psutil
import pytest
import torch

import aggbench
from aggbench import torch_private
from aggbench.backend import default_group
from aggbench.kernels import jit
from aggbench.launcher import rendezvous


def test_shared_memory_is_private_and_every_socket_is_on_loopback(ranks):
    def work(rank):
        links = [path for path in Path("/proc/self/fd").iterdir() if path.is_symlink()]
        shared = [path.stat() for path in links if str(path.readlink()).startswith("/dev/shm/")]
        modes = {(stat.S_IMODE(each.st_mode), each.st_nlink) for each in shared}
        return modes, {each.laddr.ip for each in psutil.Process().net_connections("tcp")}

    for modes, addresses in ranks(3, work):
        assert modes == {(0o600, 0)}
        assert {ip.removeprefix("::ffff:") for ip in addresses} == {"127.0.0.1"}
    listening = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("lacking", "warning", "backend"),
    [("can_host_backend", "using stock gloo", "gloo"), ("is_known", "untested on torch", "shm")],
)
def test_an_unknown_torch_works_with_one_warning(monkeypatch, lacking, warning, backend):
    monkeypatch.setattr(torch_private, lacking, lambda: False)
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    default_group.backend_name.cache_clear()
    model = torch.nn.Linear(1, 1)
    model.weight.grad = torch.ones(1, 1)
    try:
        with pytest.warns(UserWarning, match=warning) as caught:
            aggbench.init()
        aggbench.create("topk").agg_grad()(model)
        assert (len(caught), aggbench.comm.backend(), model.weight.grad) == (1, backend, 1)
    finally:
        rendezvous.leave()
        default_group.backend_name.cache_clear()


def test_kernels_compile_with_nowhere_to_keep_them():
    # numba has no place for the cache of a function with no file, as in a read-only installation.
    double = eval("lambda x: 2 * x")
    jit._warn_of_no_cache.cache_clear()
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR") as caught:
        results = [jit.compile_cached(numba.njit, "i8(i8)", double)(x) for x in (1, 2)]
    assert (results, len(caught)) == ([2, 4], 1)


def defined(path, **names):
    exec(compile(path.read_text(), path, "exec"), scope := {"__name__": __name__, **names})
    return scope[path.stem]


def compiled_afresh(folder):
    """As a new process would. The kernel calls a function from the file beside it."""
    jit._sources.cache_clear()
    factor = jit.inline(defined(folder / "callee.py"))
    caller = defined(folder / "caller.py", factor=factor)
    return jit.compile_cached(numba.njit, "i8(i8)", caller)


def test_the_cache_of_kernels_is_never_stale_and_may_be_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    (tmp_path / "caller.py").write_text("def caller(x): return factor() * x")
    for factor, hits in ((2, 0), (3, 0), (3, 1)):
        (tmp_path / "callee.py").write_text(f"def callee(): return {factor}")
        kernel = compiled_afresh(tmp_path)
        assert (kernel(1), kernel.stats.cache_hits.total()) == (factor, hits)
    for path in tmp_path.glob("*/*.nbc"):
        path.write_bytes(b"")
    jit._warn_of_no_cache.cache_clear()
    with pytest.warns(UserWarning, match="damaged"):
        assert compiled_afresh(tmp_path)(1) == 3

"""Real launchers start `init` and the commands. All traffic stays in namespaces."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import USER_CODE
from tests.slow import slurm

PYTHON = shlex.quote(sys.executable)
OPEN_MPI = Path(__file__).parents[2] / "build/peers/bin/mpirun"
OPEN_MPI_OPTIONS = "--allow-run-as-root --oversubscribe --bind-to none"
RUN = "run --model mine.py:tiny --iters 2 --strategy mine.py:Mean --no-baseline"

# Each rank adds its argument, so a sum shows that no rank of another job took part.
PROGRAM = """
import json, os, sys, torch, aggbench
aggbench.init("gloo", timeout=60)
total = torch.tensor(float(sys.argv[1]))
torch.distributed.all_reduce(total)
found = [total.item(), aggbench.comm.rank(), aggbench.comm.local_rank()]
os.write(1, json.dumps([*found, os.environ.get("GLOO_SOCKET_IFNAME")]).encode() + b"\\n")
torch.distributed.barrier()
"""


@pytest.fixture
def shell(tmp_path):
    """`shell(prefix, script)` runs a script in a folder with `program.py` and `mine.py`."""
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mine.py").write_text(USER_CODE)

    def run(prefix, script, status=0):
        done = subprocess.run(
            [*prefix, "sh", "-ec", f"cd {shlex.quote(str(tmp_path))}; {script}"],
            env={k: v for k, v in os.environ.items() if k != "GLOO_SOCKET_IFNAME"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == status, done.stdout + done.stderr
        done.ranks = sorted(json.loads(s) for s in done.stdout.splitlines() if s.startswith("["))
        return done

    return run


@pytest.fixture
def host():
    """The words that run a command on a host with only loopback, and end all that it starts."""
    spaces = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    up = ["sh", "-ec", f'PATH={shlex.quote(slurm.PATH)} ip link set lo up; exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*spaces, *up, "true"]).returncode:
        pytest.skip("it needs namespaces, and iproute2")
    return [*spaces, *up]


@pytest.fixture
def open_mpi():
    if not OPEN_MPI.exists():
        pytest.skip("make test-all installs Open MPI")
    return f"{shlex.quote(str(OPEN_MPI))} {OPEN_MPI_OPTIONS}"


@pytest.fixture
def mpich():
    return shutil.which("mpiexec.hydra") or pytest.skip("mpiexec.hydra not found: install mpich")


@pytest.fixture(scope="module")
def login(tmp_path_factory):
    if reason := slurm.obstacle():
        pytest.skip(reason)
    with slurm.cluster(tmp_path_factory.mktemp("slurm")) as prefix:
        yield prefix


@pytest.mark.parametrize("launcher", ["open_mpi", "mpich"])
def test_two_jobs_of_mpirun_share_a_host(request, shell, host, launcher):
    start = f"{request.getfixturevalue(launcher)} -n 2 {PYTHON} program.py"
    done = shell(host, f"{start} 1 & {start} 10; wait $!")
    assert done.ranks == [[total, rank, rank, "lo"] for total in (2, 20) for rank in (0, 1)]
    assert "Warning" not in done.stderr


def test_train_under_mpirun(shell, host, open_mpi, tmp_path):
    train = "train --task mine.py:task --strategy allreduce --output out.json"
    done = shell(host, f"{open_mpi} -n 2 {PYTHON} -m aggbench {train}")
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["cases"][0]["status"], done.stderr.count("Saved")) == ("ok", 1)
    assert [each["ranks"] for each in saved["machine_info"]["hosts"]] == [[0, 1]]


def test_srun_on_two_nodes_whose_names_resolve_to_loopback(shell, login):
    done = shell(
        login, f"srun --nodes 2 --ntasks-per-node 2 --distribution cyclic {PYTHON} program.py 1"
    )
    assert done.ranks == [[4, rank, rank // 2, "eth0"] for rank in range(4)]
    assert "Warning" not in done.stderr


def test_run_under_srun(shell, login, tmp_path):
    shell(login, f"srun --nodes 2 --mpi pmi2 {PYTHON} -m aggbench {RUN} --backend gloo --output o")
    saved = json.loads((tmp_path / "o").read_text())
    (case,) = saved["cases"]
    assert (case["world_size"], case["hosts"], case["relative_error"] < 1e-6) == (2, 2, True)
    assert [each["name"] for each in saved["machine_info"]["hosts"]] == ["node01", "node02"]


def test_a_batch_script_without_srun_is_alone_and_says_so(shell, login):
    done = shell(
        login,
        f"sbatch --quiet --ntasks 4 --output log --wrap '{PYTHON} program.py 1; touch end'; "
        "until [ -e end ]; do sleep 0.1; done; cat log",
    )
    assert done.ranks == [[1, 0, 0, None]]
    assert "Slurm has allocated 4 tasks, but this process is on its own" in done.stdout


def test_torchrun_inside_srun(shell, login):
    torchrun = f"{PYTHON} -m torch.distributed.run --nnodes 2 --master-addr node01"
    done = shell(login, f"srun --nodes 2 sh -c '{torchrun} --node-rank $SLURM_NODEID program.py 1'")
    assert done.ranks == [[2, 0, 0, "eth0"], [2, 1, 0, "eth0"]]
    assert "separate groups" not in done.stderr


def test_mpirun_inside_an_allocation(shell, login, open_mpi):
    start = f"salloc --nodes 2 --ntasks-per-node 2 {open_mpi} --map-by node"
    done = shell(login, f"{start} -n 3 -x MASTER_ADDR=node01 {PYTHON} program.py 1")
    assert done.ranks == [[3, rank, rank // 2, "eth0"] for rank in range(3)]
    done = shell(login, f"{start} -n 2 {PYTHON} -m aggbench probe", status=2)
    assert "Error: mpirun has started 2 ranks, and MASTER_ADDR is not set" in done.stderr


def test_the_shell_of_srun_pty_does_not_wait_for_the_other_tasks(shell, login):
    # The other task has no terminal, and so nothing is typed into its shell.
    typed = shlex.quote(f"[ -t 0 ] && {PYTHON} program.py 1 > log 2>&1; exit")
    terminal = shlex.quote(f"srun --ntasks 2 --pty bash --norc -ic {typed}")
    done = shell(login, f"script --quiet --command {terminal} /dev/null > /dev/null; cat log")
    assert done.ranks == [[1, 0, 0, None]]
    assert "Slurm has allocated 2 tasks" in done.stdout

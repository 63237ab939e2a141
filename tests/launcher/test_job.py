"""What the launchers' variables are taken to mean. tests/slow has the launchers themselves."""

import pytest

import aggbench
from aggbench.launcher import job

MASTER = "MASTER_ADDR=first MASTER_PORT=29500"
BATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4 SLURM_NNODES=2"
SRUN = (
    f"{BATCH} SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=4 "
    "SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[07-08]"
)
ONE_TASK = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_NTASKS=1 SLURM_NNODES=1"
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_RANK=5 PMIX_NAMESPACE=a"
)
MPICH = "PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3"
TORCHRUN = f"TORCHELASTIC_RUN_ID=x RANK=6 WORLD_SIZE=8 LOCAL_RANK=0 GROUP_WORLD_SIZE=4 {MASTER}"

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (TORCHRUN, (6, 8, 0, "first")),
        (f"{SRUN} {TORCHRUN}", (6, 8, 0, "first")),
        (f"RANK=1 WORLD_SIZE=2 {MASTER}", (1, 2, None, "first")),
        (f"RANK=0 WORLD_SIZE=1 {MASTER}", (0, 1, None, "first")),
        (SRUN, (3, 4, 1, "gpu07")),
        (f"{SRUN} SLURM_STEP_NODELIST=r[2-3]n[09,11],z", (3, 4, 1, "r2n09")),
        (f"{SRUN} SLURM_STEP_NODELIST=big,gpu[1-2]", (3, 4, 1, "big")),
        (f"{SRUN} SLURM_STEP_NUM_NODES=1", (3, 4, 1, "127.0.0.1")),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=4", (3, 4, 1, "gpu07")),
        (f"{SRUN} WORLD_SIZE=4 {MASTER}", (3, 4, 1, "first")),
        (f"{SRUN} RANK=3 WORLD_SIZE=4 LOCAL_RANK=0", (3, 4, 0, "gpu07")),
        (f"{SRUN} RANK=13 WORLD_SIZE=16 {MASTER}", (13, 16, None, "first")),
        (f"{SRUN} {OPEN_MPI} MASTER_ADDR=first", (5, 6, 2, "first")),
        (f"{BATCH} {OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=6 RANK=", (5, 6, 2, "127.0.0.1")),
        (f"{SRUN} {MPICH} MASTER_ADDR=first", (5, 6, 2, "first")),
        ("PMI_RANK=5 PMI_SIZE=6 MASTER_ADDR=first", (5, 6, None, "first")),
    ],
)
def test_the_innermost_launcher_describes_the_job(variables, given, expected):
    variables(given)
    found = job.find()
    assert (found.rank, found.world_size, found.local_rank, found.address) == expected


def test_each_job_has_a_port_of_its_own(variables):
    ports = []
    for change in (SRUN, "SLURM_PROCID=0", "SLURM_STEP_ID=1", "SLURM_JOB_ID=8", "MASTER_PORT=99"):
        variables(change)
        ports.append(job.find().port)
    assert (ports[0], len(set(ports)), ports[-1]) == (ports[1], 4, 99)


@pytest.mark.parametrize("given", ["", ONE_TASK, "RANK=0", "RANK=0 WORLD_SIZE=1", "LOCAL_RANK=0"])
def test_a_process_with_no_peers_is_quietly_alone(variables, given):
    variables(given)
    assert job.find() is None


@pytest.mark.parametrize(
    ("given", "size", "warning"),
    [
        (BATCH, None, "allocated 4 tasks.*start it with srun"),
        (f"{BATCH} SLURM_NTASKS=", None, "allocated 2 nodes"),
        (f"{SRUN} SLURM_STEP_ID=4294967290 PMI_RANK=0 PMI_SIZE=4", None, "start it with srun"),
        (f"{ONE_TASK} {BATCH}", None, "start it with srun"),
        (f"{OPEN_MPI} RANK=0 WORLD_SIZE=1", None, "mpirun has started 6.*unset it and RANK"),
        (f"{SRUN} {TORCHRUN} GROUP_WORLD_SIZE=1", 8, "separate groups.*torchrun --nnodes 4"),
        (f"{SRUN} RANK=0 WORLD_SIZE=4", 4, "RANK is 0 where srun has started rank 3"),
        ("PMIX_RANK=2", None, "PMIX_RANK is set by a launcher that aggbench does not know"),
    ],
)
def test_leaving_other_processes_out_is_never_silent(variables, given, size, warning):
    variables(given)
    with pytest.warns(UserWarning, match=warning):
        assert getattr(job.find(), "world_size", None) == size


def test_launch_inside_a_job_says_that_it_does_not_join_it(variables):
    variables(SRUN)
    with pytest.warns(UserWarning, match="srun has started 4 processes, and each now starts"):
        assert aggbench.launch(lambda rank: aggbench.comm.world_size(), 1) == [1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (OPEN_MPI, "MASTER_ADDR is not set.*-x MASTER_ADDR"),
        (f"{SRUN} {MPICH}", "MASTER_ADDR is not set"),
        (f"{SRUN} MASTER_ADDR=localhost", "localhost, which other hosts cannot reach"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=first", "MASTER_PORT is not set"),
        (f"WORLD_SIZE=2 {MASTER}", "WORLD_SIZE is 2, but RANK is not set"),
        (f"{SRUN} WORLD_SIZE=16", "WORLD_SIZE is 16, but RANK is not set"),
        (f"{SRUN} RANK=0", "RANK is 0, but WORLD_SIZE is not set"),
        (f"RANK=2 WORLD_SIZE=2 {MASTER}", "number the ranks from 0"),
        (f"RANK=$SLURM_PROCID WORLD_SIZE=2 {MASTER}", "RANK is '.SLURM_PROCID'"),
        (f"RANK=0 WORLD_SIZE=1000000000 {MASTER}", "from 1 to 1048576"),
        (f"{SRUN} MASTER_PORT=70000", "from 1 to 65535"),
    ],
)
def test_a_job_that_cannot_be_joined_is_refused(variables, given, message):
    variables(given)
    with pytest.raises(ValueError, match=message):
        job.find()

"""A Slurm cluster of two nodes, which lives in network, mount and process namespaces of its own.

Each node's own name resolves to 127.0.1.1 there, as on Debian.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
PROGRAMS = ("slurmctld", "slurmd", "srun", "sbatch", "munged", "ip", "unshare", "nsenter")

CONFIG = """
ClusterName=test
SlurmctldHost=login(10.0.0.100)
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool-%n
SlurmdPidFile=/run/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=node[01-02] NodeAddr=10.0.0.[1-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""

START = r"""
mount -t tmpfs -o mode=755 none /run
hostname login
hosts() {
    printf '127.0.0.1 localhost\n10.0.0.100 login\n10.0.0.1 node01\n10.0.0.2 node02\n' |
        sed "s/.* $1$/127.0.1.1 $1/" > /run/hosts-$1
}
hosts none; mount --bind /run/hosts-none /etc/hosts
ip link set lo up
ip link add br0 type bridge; ip address add 10.0.0.100/24 dev br0; ip link set br0 up
(umask 077; head -c 128 /dev/urandom > /run/munge.key)
munged --key-file /run/munge.key --socket /run/munge.socket --pid-file /run/munge.pid \
    --log-file /run/munge.log --seed-file /run/munge.seed
mkdir /run/state
slurmctld -D &
for i in 1 2; do
    ip netns add h$i; ip link add v$i type veth peer name eth0 netns h$i
    ip link set v$i master br0 up; ip -n h$i link set lo up
    ip -n h$i address add 10.0.0.$i/24 dev eth0; ip -n h$i link set eth0 up
    hosts node0$i; mkdir /run/spool-node0$i
    nsenter --net=/run/netns/h$i unshare --mount --uts sh -ec \
        "hostname node0$i; mount --bind /run/hosts-node0$i /etc/hosts; exec slurmd -D" &
done
until [ "$(sinfo --noheader --states idle --format %D)" = 2 ]; do sleep 0.2; done
touch ready
wait
"""


def obstacle():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"{missing[0]} not found: install slurmctld, slurmd, slurm-client, munge, iproute2"
    if (
        sys.platform != "linux"
        or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode
    ):
        return "Slurm's daemons need root, and namespaces"
    return None


@contextmanager
def cluster(folder: Path):
    """The words that run a command on the login host."""
    (folder / "slurm.conf").write_text(CONFIG)
    variables = ["env", f"SLURM_CONF={folder / 'slurm.conf'}", f"PATH={PATH}"]
    spaces = ["--net", "--mount", "--uts", "--pid"]
    command = [*variables, "unshare", *spaces, "--kill-child", "--mount-proc", "sh", "-ec", START]
    with (folder / "log").open("w") as log:
        started = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while not (folder / "ready").exists():
            is_starting = started.poll() is None and time.monotonic() < deadline
            assert is_starting, (folder / "log").read_text()
            time.sleep(0.1)
        (first,) = psutil.Process(started.pid).children()
        yield [*variables, "nsenter", f"--target={first.pid}", *spaces]
    finally:
        started.kill()
        started.wait()

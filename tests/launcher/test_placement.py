"""Local ranks, GPUs and cores on machines that the tests do not have, from stand-ins for them."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import aggbench
from aggbench.bench.site import Site
from aggbench.launcher import meeting, resources
from aggbench.launcher.job import Job
from aggbench.launcher.placement import Member, place
from aggbench.launcher.pool import Pool
from aggbench.launcher.resources import Cpus


def member(host="a", gpus="", local_rank=None, cores=range(8), quotas=None):
    return Member(host, local_rank, list(gpus), Cpus(host, list(cores), quotas or {}), "127.0.0.1")


def test_ranks_that_were_dealt_round_the_hosts_get_local_ranks():
    placed = place([member(host) for host in "ababa"])
    assert [each.local_rank for each in placed] == [0, 0, 1, 1, 2]
    assert [each.ranks_on_host for each in placed] == [3, 2, 3, 2, 3]


@pytest.mark.parametrize(
    ("members", "gpus"),
    [
        ([member("a", "AB"), member("a", "AB"), member("b", "CD"), member("b", "CD")], 4),
        ([member("a", "A", 0), member("a", "B", 1)], 2),
        ([member("a", "A"), member("a", "A")], 1),
        ([member("a", "AB", 0), member("a", "AB", 0)], 1),
        ([member("a", "AB"), member("b", "")], 0),
    ],
)
def test_all_ranks_count_the_same_gpus(members, gpus):
    assert {each.gpus for each in place(members)} == {gpus}


@pytest.mark.parametrize(("mine", "theirs", "index"), [("AB", "AB", 1), ("B", "A", 0)])
def test_init_takes_a_gpu_of_its_own_and_nccl(variables, port, monkeypatch, mine, theirs, index):
    variables(f"RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} OMP_NUM_THREADS=1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(mine))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=mine[i])
    )
    monkeypatch.setattr(torch.cuda, "set_device", set_device := mock.Mock())
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "init_process_group", join := mock.Mock())
    monkeypatch.setattr("aggbench.backend.emulation.install", mock.Mock())
    with ThreadPoolExecutor() as threads:
        threads.submit(meeting.meet, Job("", 0, 2, address="127.0.0.1", port=port), 30, [*theirs])
        aggbench.init(timeout=30)
    assert (join.call_args.args, set_device.call_args.args) == (("cpu:gloo,cuda:nccl",), (index,))
    assert (aggbench.comm.local_rank(), os.environ["LOCAL_WORLD_SIZE"]) == (1, "2")


@pytest.mark.parametrize(
    ("members", "cores"),
    [
        ([member("a"), member("a"), member("b")], 4),
        ([member(cores=[0]), member(cores=range(1, 8))], 1),
        ([member(quotas={"one": 2})] * 2, 1),
        ([member(quotas={"one": 2}), member(quotas={"another": 2})], 2),
    ],
)
def test_ranks_share_cores_and_quotas(members, cores):
    assert {each.cores_per_rank for each in place(members)} == {cores}


CGROUPS = {
    "docker": ("0::/", {"cpu.max": "200000 100000", "memory.max": "1000"}),
    "a slice above the job": (
        "0::/slice/job",
        {"slice/cpu.max": "200000 100000", "slice/job/cpu.max": "max 100000"}
        | {"slice/memory.max": "1000", "slice/job/memory.max": "max"},
    ),
    "docker on version 1": (
        "4:memory:/docker/1f\n3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/",
        {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "50000"}
        | {"memory/memory.limit_in_bytes": "1000"},
    ),
}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def mount(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(resources, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    return mount


@pytest.mark.parametrize("kind", CGROUPS)
def test_a_quota_of_two_cores_in_64(cgroups, kind):
    cgroups(*CGROUPS[kind])
    assert (Site().threads(None, 2), Site().cores_per_rank(4)) == (1, 0.5)
    assert [Site().machine_info()[key] for key in ("cores", "memory_bytes")] == [2, 1000]


@pytest.mark.parametrize(("quota", "threads"), [("-1", 32), ("600000", 3)])
def test_launched_ranks_get_their_share_of_threads(cgroups, quota, threads):
    cgroups("1:cpu:/", {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": "100000"})
    with Pool(2, timeout_s=60) as pool:
        assert pool.run(lambda rank: torch.get_num_threads()) == [threads] * 2

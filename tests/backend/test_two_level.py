"""Shared memory within hosts and gloo between them. tests/slow has hosts that are not pretended."""

import warnings
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from aggbench import comm, create
from aggbench.backend.gloo import GlooTransport
from tests.backend.test_differential import compare
from tests.training.loops import Loop, one_process

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore::FutureWarning")]


def on_hosts(names):
    return mock.patch("aggbench.backend.shm.segment._host", return_value=names[dist.get_rank()])


@contextmanager
def group_on(hosts):
    with on_hosts(hosts):
        group = dist.new_group(timeout=timedelta(seconds=30))
    yield group
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize("hosts", ["abba", "abaa"])
def test_random_calls_give_what_stock_gloo_gives(ranks, hosts):
    def work(rank):
        with group_on(hosts) as group:
            kinds = compare(rank, 100, None, group)
            return comm.backend(group=group), comm.all_reduce(rank, group=group), kinds

    assert ranks(4, work) == [("shm+gloo", 6, 12)] * 4


def test_gloo_carries_half_of_an_all_reduce_for_each_rank_and_only_between_hosts(ranks):
    def work(rank):
        spy = mock.patch.object(
            GlooTransport, "_all_reduce", autospec=True, side_effect=GlooTransport._all_reduce
        )
        with group_on("aabb") as group, spy as reduced:
            dist.all_reduce(torch.ones(1001), group=group)
        return [(call.args[0].size, call.args[1].numel()) for call in reduced.call_args_list]

    assert ranks(4, work) == [[(2, 501)], [(2, 500)]] * 2


def test_a_mean_by_shards_takes_unequal_parts_and_does_not_overflow(ranks):
    def work(rank):
        parts = [torch.full([size], 60_000.0 - 64 * rank).half() for size in (3, 0, 1, 2)]
        with group_on("abab") as group:
            dist.reduce_scatter(parts[rank], parts, dist.ReduceOp.AVG, group)
        return parts[rank].tolist()

    assert ranks(4, work) == [[59_904] * size for size in (3, 0, 1, 2)]


def test_ddp_and_strategies_train_on_it(ranks):
    def work(rank):
        expected = one_process(range(3), range(4))
        with group_on("aabb") as group, on_hosts("aabb"):
            for spec in (None, "allreduce", "hierarchical:ranks_per_host=2"):
                if spec:
                    loop = Loop("hook", create(spec, group=group), process_group=group)
                else:
                    loop = Loop("explicit", "allreduce")
                    loop.forward = DistributedDataParallel(loop.model, process_group=group)
                    loop.aggregate = None
                torch.testing.assert_close(loop.run(range(3)), expected)
            hosts = loop.strategy._agg_hosts
            groups = loop.strategy.group, hosts._within.group, hosts._between.group
            return [comm.backend(group=each) for each in groups]

    assert ranks(4, work) == [["shm+gloo", "shm", "gloo"]] * 4


def test_a_call_that_fails_on_one_host_is_never_paired_with_another(ranks):
    def work(rank):
        with group_on("aabb") as group:
            group.set_timeout(timedelta(seconds=1))
            errors = []
            for size in (8 + 2 * (rank == 3), 8):
                with pytest.raises(RuntimeError) as caught:
                    dist.all_reduce(torch.ones(size), group=group)
                errors.append(str(caught.value))
        return errors

    *_, (first, _) = errors = ranks(4, work)
    assert "ranks [2, 3], counted there from 0: the ranks called different collectives" in first
    assert all("out of use" in second for _, second in errors)


def test_a_dtype_that_gloo_cannot_reduce_is_refused_on_all_ranks_and_breaks_nothing(ranks):
    def work(rank):
        with group_on("aaab") as group:
            tensor = torch.ones(1, dtype=torch.int16)
            with pytest.raises(RuntimeError, match="Invalid scalar type"):
                dist.all_reduce(tensor, group=group)
            with pytest.raises(RuntimeError, match="Invalid scalar type"):
                dist.reduce(tensor, 0, group=group)
            dist.all_reduce(tensor := tensor.int(), group=group)
        return tensor.item()

    assert ranks(4, work) == [4] * 4


def test_all_fall_back_if_one_host_has_no_shared_memory(ranks, tmp_path):
    def work(rank):
        directory = str(tmp_path / "missing") if rank == 2 else "/dev/shm"
        with (
            mock.patch("aggbench.backend.shm.segment._DIRECTORY", directory),
            mock.patch("aggbench.backend.group.preference", "auto"),
            warnings.catch_warnings(record=True, action="always") as caught,
            group_on("aabb") as group,
        ):
            said = ["using gloo, since on the host of the ranks [2, 3]" in str(w) for w in caught]
            return comm.backend(group=group), comm.all_reduce(rank, group=group), said

    assert ranks(4, work) == [("gloo", 6, [True])] + [("gloo", 6, [])] * 3

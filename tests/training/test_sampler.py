import io
import random
from collections import Counter
from itertools import islice

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils import data

from aggbench.training import DistributedSamplerWrapper


class Private(data.Sampler):
    """Its randomness is out of anyone's reach."""

    def set_epoch(self, epoch):
        self.start = 100 * epoch

    def __iter__(self):
        return iter(torch.tensor(random.SystemRandom().sample(range(100), 12)) + self.start)


@given(st.integers(0, 20), st.integers(1, 7), st.booleans(), st.booleans())
@example(10, 3, False, False)
def test_each_sample_is_given_once_but_for_padding(length, replicas, shuffle, pad):
    samplers = [
        DistributedSamplerWrapper(range(length), replicas, rank, shuffle, pad=pad)
        for rank in range(replicas)
    ]
    shares = [list(sampler) for sampler in samplers]
    assert [*map(len, shares)] == [*map(len, samplers)]
    counts = Counter(index for share in shares for index in share)
    assert sorted(counts) == list(range(length))
    assert counts.total() == (-(-length // replicas) * replicas if pad else length)


def test_ranks_that_are_seeded_differently_split_one_draw(everywhere):
    def work(rank):
        torch.manual_seed(rank)
        weights, own = torch.arange(1.0, 101), torch.Generator().manual_seed(rank)
        inner = [data.WeightedRandomSampler(weights, 60, False, g) for g in (None, own)]
        before, shares = (torch.get_rng_state(), own.get_state()), []
        for sampler in map(DistributedSamplerWrapper, [*inner, Private()]):
            for epoch in (0, 1):
                sampler.set_epoch(epoch)
                shares.append(list(sampler))
        assert all(map(torch.equal, before, (torch.get_rng_state(), own.get_state())))
        return shares

    draws = [
        {i for share in shares for i in share} for shares in zip(*everywhere(work), strict=True)
    ]
    assert [*map(len, draws)] == [60, 60, 60, 60, 12, 12]
    assert draws[0] != draws[1]
    assert min(draws[5]) >= 100


@pytest.mark.parametrize("inner", [data.RandomSampler(range(24)), Private()])
def test_resuming_in_the_middle_of_an_epoch(inner):
    first, second = (DistributedSamplerWrapper(inner, 2, 1) for _ in range(2))
    first.set_epoch(3)
    items, file = iter(first), io.BytesIO()
    used = list(islice(items, 3))
    torch.save(first.state_dict(consumed=2), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second.set_epoch(3)
    assert [batch.item() for batch in data.DataLoader(range(400), sampler=second)] == [
        used[2],
        *items,
    ]
    assert len(list(second)) == first.state_dict()["position"]
    with pytest.raises(ValueError, match="num_replicas"):
        DistributedSamplerWrapper(inner, 3, 1).load_state_dict(first.state_dict())

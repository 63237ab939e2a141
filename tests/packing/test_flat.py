import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aggbench import pack_tensors, unpack_tensors


@given(st.lists(st.lists(st.integers(0, 4), max_size=3), max_size=5))
def test_unpacking_undoes_packing(shapes):
    tensors = [torch.rand(shape[::-1]).permute(list(range(len(shape)))[::-1]) for shape in shapes]
    vector, offsets, sizes = pack_tensors(iter(tensors))
    assert (len(offsets), offsets[-1]) == (len(tensors) + 1, len(vector))
    torch.testing.assert_close(unpack_tensors(vector, offsets, sizes), tensors)


def test_mixed_dtypes_lose_nothing():
    vector, offsets, sizes = pack_tensors(
        [torch.ones(2).half(), torch.tensor([[0.1]], dtype=float)]
    )
    assert (vector.tolist(), offsets, sizes) == ([1, 1, 0.1], [0, 2, 3], [(2,), (1, 1)])


def test_offsets_of_another_vector_are_refused():
    with pytest.raises(ValueError, match="do not describe a vector of 5"):
        unpack_tensors(torch.ones(5), [0, 4], [(4,)])

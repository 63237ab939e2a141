import pytest

CUTS = {1: [0, 1], 2: [0, 0.8, 1], 3: [0, 0, 0.3, 1]}


@pytest.fixture(params=["alone-1", "shm-2", "shm-3", "stock-3"])
def split(request, ranks):
    """`split(fn, *tensors)` runs `fn` on uneven parts. Of three ranks, the first has none."""
    backend, size = request.param.split("-")
    cuts = CUTS[int(size)]

    def run(function, *tensors):
        def work(rank):
            start, end = (int(cut * len(tensors[0])) for cut in cuts[rank : rank + 2])
            return function(*(tensor[start:end] for tensor in tensors))

        return [work(0)] if backend == "alone" else ranks(int(size), work, backend=backend)

    return run

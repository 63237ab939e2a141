"""A step on a link that takes as long as its encoding, which it should all but hide."""

import statistics
from functools import partial

import pytest

import aggbench
from aggbench import comm
from aggbench.backend import emulation, meter
from aggbench.network import Cluster, Link
from tests.benchmarks.race import race, subject

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("spec", ["fp16", "qsgd"])
def test_a_link_as_slow_as_the_encoding(ranks, versus, spec):
    def work(rank):
        resnet = subject("resnet50")
        step = partial(aggbench.create(spec).agg_grad(), resnet.model)
        refill = partial(resnet.load, "grads")

        def on(bits_per_s):
            with meter.recording(counter := meter.Meter()):
                with emulation.over(Cluster(Link(bits_per_s))):
                    step()
                counters.append(counter)

        # What the rank's cores do in a step, which includes carrying the emulated bytes.
        counters = []
        work_s = statistics.median(race([partial(on, 1e15)], refill, 11)[0])
        bits_per_s = 8 * comm.all_reduce(counters[-1].wire_bytes, "max") / work_s
        return race([partial(on, bits_per_s), partial(on, 1e15)], refill, 15)

    versus(
        f"{spec} on a link as slow as itself; on a free one", *ranks(2, work)[0], times_slower=1.2
    )

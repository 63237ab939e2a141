"""Gossip with compressed messages."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators import registry
from aggbench.aggregators.compressed import codec_state, wide_output
from aggbench.aggregators.neighbors import NeighborAggregation, Round, mix
from aggbench.backend.p2p import SendRecv
from aggbench.codecs import wire
from aggbench.codecs.base import Codec, CodecState, Message
from aggbench.errors import InputError, number_in
from aggbench.kernels import dense, flags
from aggbench.packing.layers import Layers
from aggbench.topology.mixing import Topology


def _share_kept(codec: Codec, sample: Tensor) -> float:
    residual = sample.clone()
    codec._take(residual, CodecState({}, True, [sample.shape], step=lambda: 2**31), True)
    return 1 - float(residual.square().sum() / sample.square().sum())


def default_step_size(codec: Codec) -> float:
    """From the share of a fixed sample's energy that the codec keeps.

    It is half that share for a harsh codec, and rises to 1 for one that loses nothing. Of the two
    samples, the flat one is the harder for a sparsifier, and is what its own errors come to be.
    """
    generator, sample = (
        torch.Generator().manual_seed(0),
        torch.empty(256, 256, device="cpu").float(),
    )
    normal = _share_kept(codec, sample.normal_(generator=generator))
    kept = min(normal, _share_kept(codec, sample.uniform_(-1, 1, generator=generator)))
    if not kept > 0:
        raise InputError(
            f"{type(codec).__name__} keeps nothing of a sample of unit size, so it has no "
            "default step size: pass step_size, and check that the codec shrinks its error"
        )
    return float(f"{kept * (1 + kept) / 2:.2g}")


class ChocoAggregation(NeighborAggregation):
    """Neighbours keep estimates x̂ of each other, and send only compressed corrections to them.

        q[i] = encode(x[i] − x̂[i]),  x̂[i] = x̂[i] + decode(q[i])
        x[i] = x[i] + step_size · Σ W[i, j] · (x̂[j] − x̂[i])

    A rank stores its own estimate and that sum, whatever its degree. The first call sends the
    weights whole, so that the estimates start exact. Module buffers are mixed uncompressed.

    Args:
        codec: the spec of a compressor, or a `Codec`.
        topology: as for gossip, but one that does not change.
        step_size: the consensus step size. The default follows from how much the codec keeps.

    Koloskova et al., "Decentralized Stochastic Optimization and Gossip Algorithms with Compressed
    Communication", 2019.
    """

    ops = ("avg",)
    target = "weights"
    _buffers_apart = True
    warmup = 1

    def __init__(
        self,
        codec: Any = "topk:ratio=0.1",
        topology: Any = "ring",
        step_size: float | None = None,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        self.codec = registry.create_codec(codec)
        chosen = default_step_size(self.codec) if step_size is None else step_size
        self.step_size = number_in("step_size", chosen, "(0, 1]")
        self._use_topology(topology, 0)

    def _topology_at(self, world_size: int, source: Any = None) -> Topology:
        topology = super()._topology_at(world_size, source)
        if topology.period > 1:
            raise InputError(
                "choco needs neighbours that stay, since they keep estimates of each other: use "
                "a fixed topology, such as ring or exponential"
            )
        return topology

    def _reduce(self, layers: Layers, op: str, denom: Any) -> None:
        step, weights = self._round(), layers.tensors()
        if layers.pack.only_buffers:
            return mix(weights, step, op, self.group, layers.pack)
        estimate, pull = self._kept("estimate", layers), self._kept("pull", layers)
        if self._begun():
            mine = self._correct(weights, estimate, layers)
            shaped = pull.view(layers.pack.shape)
            for source, message in self._swap(mine, step, pull.device).items():
                self.codec._add(message, shaped, step.sources[source])
            self.codec._add(mine, shaped, step.own - 1)
        else:
            dense.accumulate(estimate, weights, 0.0)
            mix([pull.copy_(estimate)], step, op, self.group, layers.pack)
            pull -= estimate
            self._begin()
        torch._foreach_add_(weights, dense.parts(pull, weights), alpha=self.step_size)

    def _correct(self, weights: list[Tensor], estimate: Tensor, layers: Layers) -> Message:
        """Encode what this rank's estimate lacks, and add it as the neighbours will."""
        shape = layers.pack.shape
        # The pack's buffer is free, unless the weights themselves had to be put there.
        free = len(weights) > 1 and not layers.pack.converts
        gap = wide_output(layers) if free else estimate.new_empty(shape)
        finite = dense.accumulate(torch.neg(estimate.view(shape), out=gap), weights, 1.0)
        flags.fill_unless(finite, gap, 0)  # Infinite weights must not spoil the estimates for good.
        message = self.codec._take(gap, codec_state(self.bucket, True, self.group), False)
        self.codec._add(tuple(t.clone() for t in message), estimate.view(shape), 1.0)
        return message

    def _swap(self, mine: Message, step: Round, device: torch.device) -> dict[int, Message]:
        size = wire.size_of(mine)
        sizes, like = dict.fromkeys(step.sources, size), mine if self.codec._fixed_size else None
        if like is None:
            announced = dict.fromkeys(step.targets, torch.full([1], size, device=device))
            rooms = {source: torch.empty(1, dtype=torch.int64, device=device) for source in sizes}
            sizes = {s: int(n) for s, n in SendRecv(announced, rooms, self.group).wait().items()}
        sent = wire.write(mine, True, size, device)
        rooms = {source: sent.new_empty(length) for source, length in sizes.items()}
        received = SendRecv(dict.fromkeys(step.targets, sent), rooms, self.group).wait()
        return {source: wire.read(packed, like) for source, packed in received.items()}

"""Gossip with compressed messages."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import Aggregation, Bucket, Codec, codecs, create_codec, exchanges
from aggbench.errors import InputError, number_in
from aggbench.kernels import fill_unless

# The key of a layer's checksum of W. Released checkpoints have True there.
_MATRIX = "begun"
# A saved sum that is off by more than these shares, of itself and of x̂, is from another W.
_RELATIVE_TOLERANCE, _ROUNDING = 0.01, 1e-6


def _share_kept(codec: Codec, sample: Tensor) -> float:
    residual = sample.clone()
    codec.encode_and_subtract(residual, codecs.CodecState({}, True, [sample.shape], step=2**31))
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


class ChocoAggregation(Aggregation):
    """CHOCO: gossip of weights in which neighbours send only compressed corrections.

    Each rank's neighbours keep an estimate x̂ of its weights x:

        q[i] = encode(x[i] − x̂[i]),  x̂[i] = x̂[i] + decode(q[i])
        x[i] = x[i] + step_size · Σ W[i, j] · (x̂[j] − x̂[i])

    A rank stores its own estimate and that sum: two copies of the model, whatever its degree. The
    first call sends the weights whole, so that the estimates start exact. After it, a rank waits
    for its neighbours only. Module buffers are mixed uncompressed. The only op is `avg`.

    With `sign` the last digits of agreement take thousands of rounds. `powersgd` gets a small step
    and is slow too. With `threshold` the ranks agree only to about its magnitude.

    From [Koloskova et al., 2019](https://arxiv.org/abs/1902.00340).

    Args:
        codec: the spec of a compressor, or a `Codec`.
        topology: as for `gossip`, but one that does not change from step to step.
        step_size: the consensus step size. The default is δ(1 + δ)/2, where δ is the share of a
            fixed sample's energy that the codec keeps.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench
        >>> aggbench.create("choco:codec=(topk:ratio=0.1)").step_size
        0.17
        >>> aggbench.create("choco:codec=(qsgd:bits=8)").step_size
        1.0
    """

    ops = ("avg",)
    target = "weights"
    neighbors_only = True
    claims = frozenset({"consensus"})
    _agg_buffers_apart = True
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
        self.codec = create_codec("codec", codec)
        chosen = default_step_size(self.codec) if step_size is None else step_size
        self.step_size = number_in("step_size", chosen, "(0, 1]")
        self._neighbors = exchanges.Neighbors(topology, fixed=True)
        if isinstance(warmup := getattr(self.codec, "warmup", 0), int):
            self.warmup = max(self.warmup, warmup)

    @property
    def _agg_ignores_shapes(self) -> bool:  # type: ignore[override]
        return self.codec.ignores_shapes

    def _agg_check(self, world_size: int, names: Sequence[str] | None) -> None:
        self._neighbors.check(world_size)

    def _agg_bucket(self, bucket: Bucket, op: str) -> Iterator[Any]:
        if bucket.holds_buffers:
            yield from self._neighbors.mix(bucket, op)
            return
        estimate, pull = bucket.state_tensor("estimate"), bucket.state_tensor("pull")
        # The sum holds for one W.
        matrix, states = self._neighbors.matrices(bucket)[0], bucket.layer_states
        checksum = f"{zlib.crc32(matrix.round(9).tobytes()):08x}"
        known = {state.get(_MATRIX) for state in states}
        if known == {True}:
            yield from self.__verify(bucket, estimate, pull)
        if known in ({True}, {checksum}):
            yield from self.__correct(bucket, estimate, pull)
        else:
            bucket.add_to(estimate, keep=0)
            yield from self._neighbors.mix(bucket, op, pull.copy_(estimate))
            pull -= estimate
        for state in states:
            state[_MATRIX] = checksum
        bucket.add_from(pull, self.step_size)

    def __verify(self, bucket: Bucket, estimate: Tensor, pull: Tensor) -> Iterator[Any]:
        """Work out the sum anew. If only rounding differs, the saved one stays."""
        yield from self._neighbors.mix(bucket, "avg", true := estimate.clone())
        true -= estimate
        if (true - pull).norm() > _RELATIVE_TOLERANCE * true.norm() + _ROUNDING * estimate.norm():
            pull.copy_(true)

    def __correct(self, bucket: Bucket, estimate: Tensor, pull: Tensor) -> Iterator[Any]:
        """Send what this rank's estimate lacks, and add all corrections as the neighbours do."""
        by_layer, rank = len(bucket.names) == 1, bucket.group.rank()
        like = estimate.shape, estimate.dtype
        gap = torch.empty_like(estimate) if by_layer else bucket.scratch("gap", *like)
        finite = bucket.add_to(torch.neg(estimate, out=gap))
        fill_unless(finite, gap, 0)  # Infinite weights must not stay in the estimates for good.
        sending = self._neighbors.send(bucket, self.codec, gap)
        del gap  # By layer it is freed once it has been encoded.
        messages = yield from sending
        self.codec.decode_and_add(tuple(t.clone() for t in messages[rank]), estimate)
        weights = self._neighbors.matrices(bucket)[0][rank]
        for sender, message in messages.items():
            self.codec.decode_and_add(message, pull, float(weights[sender]) - (sender == rank))

"""The exchanges of the quantizers, whose bytes grow with the ranks as all-reduce's do."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from aggbench.backend import routes
from aggbench.codecs.base import Codec, CodecState
from aggbench.codecs.quantized import Quantizer, Sign
from aggbench.exchanges import stretches
from aggbench.exchanges.base import Exchange, Steps
from aggbench.exchanges.pipeline import Piece, Pipeline
from aggbench.exchanges.stretches import Decode, Encode
from aggbench.feedback import Feedback, is_usual
from aggbench.kernels import blocks, flags
from aggbench.kernels.blocks import Part

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

# After each sum, a word that is set if all that its sender has read of its gradient is finite.
_FLAG_BYTES = 4


class Sharded(Exchange):
    """Each rank sums one shard for all, so that a quantizer's bytes grow as all-reduce's do.

        send each other rank its shard, encoded            (all-to-all)
        add the shards received to this rank's own
        encode that sum, and send it to all                (all-gather)

    It takes `QSGD`, `Sign`, `FP8`, `EDEN` and `Codebook`, with `Feedback` or `ErrorFeedback`, and
    no part of yours.

    A rank's own shard is encoded once, as part of the sum. So under error feedback that stretch of
    its residual is the residual of the sum. Large shards travel in pieces, which overlap.

    Examples:
        >>> from aggbench import codecs, exchanges, feedback
        >>> exchange, kept = exchanges.Sharded(), feedback.ErrorFeedback()
        >>> exchange.suits(codecs.QSGD(), kept), exchange.suits(codecs.TopK(), kept)
        (True, False)
    """

    def suits(self, codec: Codec, feedback: Feedback) -> bool:
        return isinstance(codec, Quantizer) and codec._is_fused and is_usual(feedback)

    def run(self, bucket: "Bucket", codec: Any, feedback: Feedback, scale: float) -> Steps:
        return _Shards(bucket, codec, feedback, scale).exchange()


class MajorityVote(Sharded):
    """Give each element the sign that most ranks sent, and the ranks' mean scale.

    It goes by shards as `Sharded` does, and takes only `Sign`. A tie goes to the side with the
    larger scales. From [Bernstein et al., 2019](https://arxiv.org/abs/1810.05291).

    Examples:
        >>> from aggbench import codecs, exchanges, feedback
        >>> vote, nothing = exchanges.MajorityVote(), feedback.Feedback()
        >>> vote.suits(codecs.Sign(), nothing), vote.suits(codecs.QSGD(), nothing)
        (True, False)
    """

    def suits(self, codec: Codec, feedback: Feedback) -> bool:
        return isinstance(codec, Sign) and super().suits(codec, feedback)

    def run(self, bucket: "Bucket", codec: Any, feedback: Feedback, scale: float) -> Steps:
        return _Votes(bucket, codec, feedback, scale).exchange()


class _Shards:
    """One bucket's exchange. A piece has the same stretch of every shard."""

    _encodes_own_shard = False

    def __init__(
        self, bucket: "Bucket", codec: Quantizer, feedback: Feedback, scale: float
    ) -> None:
        self._codec, self._scale, self._subtract = codec, scale, feedback.keeps_residual
        self._group, self._rank, ranks = bucket.group, bucket.group.rank(), bucket.group.size()
        self._data, state = (
            stretches.of(bucket, codec, feedback),
            CodecState.of(bucket, self._subtract),
        )
        self._seeds = [codec._seed(state, owner) for owner in range(ranks)]
        self._size = bucket._layers.pack.shape.numel()
        self._length = -(-self._size // ranks)
        self._pipeline = Pipeline(bucket, self._length, ranks * self._row_bytes(self._length), 2)
        # Shared memory can trade equal parts in place.
        copies = 1 if routes.shared_memory(self._group) else 2
        shape = self._pipeline.slots, copies, ranks * self._row_bytes(self._pipeline.length)
        self._buffers = bucket.scratch("messages", shape, torch.uint8)

    def _row_bytes(self, length: int) -> int:
        return self._codec._message_bytes(length) + _FLAG_BYTES

    def exchange(self) -> Steps:
        yield from self._pipeline.run(self._steps)
        return self._data.finish(self._finite)

    def _steps(self, piece: Piece) -> Iterator[Any]:
        group, rank, ranks = self._group, self._rank, len(self._seeds)
        used = ranks * self._row_bytes(piece.stop - piece.start)
        buffers = self._buffers[piece.slot, :, :used].unflatten(1, (ranks, -1))
        sent, *other = buffers
        received = other[0] if other else sent
        # The last shards may be short, or empty.
        starts = range(piece.start, self._size, self._length)
        spans = [(at, min(self._size, at + piece.stop - piece.start)) for at in starts]

        for owner, (start, stop) in enumerate(spans):
            if owner != rank or self._encodes_own_shard:
                part = Part(sent[owner], stop - start, piece.start)
                self._data.read(start, stop, Encode(part, self._seeds[owner], self._subtract))
        yield dist.all_to_all_single(received, sent, group=group, async_op=piece.async_op)

        rows = [*received]
        for start, stop in spans[rank : rank + 1]:
            self._sum(start, stop, [Part(row, stop - start, piece.start) for row in rows])
        rows[rank][-_FLAG_BYTES].fill_(self._data.finite)
        yield dist.all_gather(rows, rows[rank], group=group, async_op=piece.async_op)

        if piece.stop == self._length:
            self._finite = flags.of((received[:, -_FLAG_BYTES] > 0).all())
        for (start, stop), row in zip(spans, rows, strict=False):
            self._data.write(
                start, stop, Decode(Part(row, stop - start, piece.start), self._scale, False)
            )

    def _sum(self, start: int, stop: int, parts: list[Part]) -> None:
        """Encode the sum of this rank's shard into its own message."""
        others = [Decode(part, 1.0, True) for i, part in enumerate(parts) if i != self._rank]
        own = Encode(parts[self._rank], self._seeds[self._rank], self._subtract)
        self._data.read(start, stop, *others, own)


class _Votes(_Shards):
    _encodes_own_shard = True

    def _sum(self, start: int, stop: int, parts: list[Part]) -> None:
        scales = [blocks.fields(part, Sign._block, 1)[0] for part in parts]
        summed = torch.stack(scales).sum(0)
        for scale in scales:
            # One vote each, and up to half a vote among them to break ties. Zeros abstain.
            scale.copy_(torch.where(scale > 0, 1 + scale / summed / 2, 0))
        votes = [Decode(part, 1.0, sender > 0) for sender, part in enumerate(parts)]
        self._data.lend(start, stop, *votes, Encode(parts[self._rank], None, False))
        scales[self._rank].copy_(summed)

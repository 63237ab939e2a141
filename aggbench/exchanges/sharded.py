"""The exchanges of the quantizers, whose bytes grow with the ranks as all-reduce's do."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.backend import routes
from aggbench.codecs.base import Codec, CodecState
from aggbench.codecs.quantized import Quantizer, Sign
from aggbench.exchanges.base import Exchange, Steps
from aggbench.feedback import ErrorFeedback, Feedback
from aggbench.kernels import blocks, flags

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

# After each message, a word that is set if the sender's gradient is finite.
_FLAG_BYTES = 4


class Sharded(Exchange):
    """Each rank sums one shard for all. It takes the quantizers, such as `QSGD` and `Sign`.

        send each other rank its shard, encoded            (all-to-all)
        add the shards received to this rank's own
        encode that sum, and send it to all                (all-gather)

    A rank's own shard is encoded once, as part of the sum. So under error feedback that stretch
    of its residual is the residual of the sum.
    """

    _encodes_own_shard = False

    def suits(self, codec: Codec, feedback: Feedback) -> bool:
        is_usual = type(feedback) in (Feedback, ErrorFeedback)
        return isinstance(codec, Quantizer) and codec._is_fused and is_usual

    def run(self, bucket: "Bucket", codec: Any, feedback: Feedback, scale: float) -> Steps:
        group, subtract = bucket.group, feedback.keeps_residual
        rank, size = group.rank(), group.size()
        (data, finite), state = feedback.accumulate(bucket), CodecState.of(bucket, subtract)
        length, result = -(-data.numel() // size), bucket.output()
        shards, results = (
            [flat[owner * length : (owner + 1) * length] for owner in range(size)]
            for flat in (data.view(-1), result.view(-1))
        )
        message_bytes = codec._message_bytes(length)
        sent = bucket.scratch("sent", (size, message_bytes + _FLAG_BYTES), torch.uint8)
        # Shared memory can trade equal parts in place.
        in_place = routes.shared_memory(group) is not None
        received = sent if in_place else bucket.scratch("received", sent.shape, torch.uint8)
        sent[:, message_bytes].fill_(finite)
        for owner, shard in enumerate(shards):
            if len(shard) and (owner != rank or self._encodes_own_shard):
                codec._write(shard, sent[owner], codec._seed(state, owner), subtract)
        yield dist.all_to_all_single(received, sent, group=group, async_op=bucket.async_op)

        finite = flags.of((received[:, message_bytes] > 0).all())
        if len(shards[rank]):
            self._sum(codec, shards[rank], results[rank], received, rank, state)
        yield dist.all_gather(list(received), received[rank], group=group, async_op=bucket.async_op)

        for part, message in zip(results, received, strict=True):
            if len(part):
                codec._read(part, message, scale, False)
        return feedback.finish(bucket, finite, result)

    def _sum(
        self, codec: Any, shard: Tensor, spare: Tensor, rows: Tensor, rank: int, state: CodecState
    ) -> None:
        """Encode the sum of this rank's shard into its row. `spare` may be written to."""
        for sender, message in enumerate(rows):
            if sender != rank:
                codec._read(shard, message, 1.0, True)
        codec._write(shard, rows[rank], codec._seed(state, rank), state.contractive)


class MajorityVote(Sharded):
    """As `Sharded`, for `Sign`: the result has the majority's sign, and the ranks' mean scale.

    A tie goes to the side with the larger scales.
    """

    _encodes_own_shard = True

    def suits(self, codec: Codec, feedback: Feedback) -> bool:
        return isinstance(codec, Sign) and super().suits(codec, feedback)

    def _sum(
        self, codec: Any, shard: Tensor, spare: Tensor, rows: Tensor, rank: int, state: CodecState
    ) -> None:
        scales = [blocks.fields(message, len(shard), Sign._block)[0] for message in rows]
        summed = torch.stack(scales).sum(0)
        for sender, (message, scale) in enumerate(zip(rows, scales, strict=True)):
            # One vote each, and up to half a vote among them to break ties. Zeros abstain.
            scale.copy_(torch.where(scale > 0, 1 + scale / summed / 2, 0))
            codec._read(spare, message, 1.0, sender > 0)
        codec._write(spare, rows[rank], None, False)
        scales[rank].copy_(summed)

"""The exchange of the quantizers, whose bytes grow with the ranks as all-reduce's do."""

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators.compressed import CompressedAggregation, Exchanged
from aggbench.backend import routes
from aggbench.codecs.base import CodecState
from aggbench.codecs.quantized import Quantizer
from aggbench.kernels import flags
from aggbench.kernels.flags import Flag
from aggbench.packing.layers import Layers

# After each message, a word that is set if the sender's gradient is finite.
_FLAG_BYTES = 4


class ShardedAggregation(CompressedAggregation):
    """Each rank sums one shard for all.

        send each other rank its shard, encoded            (all-to-all)
        add the shards received to this rank's own
        encode that sum, and send it to all                (all-gather)

    A rank's own shard is encoded once, as part of the sum. So under error feedback that stretch
    of its residual is the residual of the sum.
    """

    codec: Quantizer

    def _exchange(
        self, work: Tensor, finite: Flag, state: CodecState, layers: Layers, alpha: float
    ) -> Exchanged:
        rank, size = dist.get_rank(self.group), dist.get_world_size(self.group)
        length = -(-work.numel() // size)
        output = self._output(work, layers)
        shards, results = (
            [flat[owner * length : (owner + 1) * length] for owner in range(size)]
            for flat in (work.view(-1), output.view(-1))
        )
        room = self.codec.message_bytes(length)
        sent = layers.pack.room("sent", (size, room + _FLAG_BYTES), torch.uint8)
        # Shared memory can trade equal parts in place.
        in_place = routes.shared_memory(self.group) is not None
        received = sent if in_place else layers.pack.room("received", sent.shape, torch.uint8)
        sent[:, room].fill_(finite)
        for owner, shard in enumerate(shards):
            if len(shard) and (owner != rank or self._encodes_own_shard()):
                self.codec.write(
                    shard, sent[owner], self.codec.seed(state, owner), self.error_feedback
                )
        dist.all_to_all_single(received, sent, group=self.group)
        finite = flags.of((received[:, room] > 0).all())
        if len(shards[rank]):
            self._combine(shards[rank], results[rank], received, received[rank], state)
        dist.all_gather(list(received), received[rank], group=self.group)
        for result, message in zip(results, received, strict=True):
            if len(result):
                self.codec.read(result, message, alpha, False)
        return output, finite

    def _encodes_own_shard(self) -> bool:
        return False

    def _combine(
        self, shard: Tensor, spare: Tensor, received: Tensor, total: Tensor, state: CodecState
    ) -> None:
        """Encode the sum of this rank's shard into `total`. `spare` may be written to."""
        rank = dist.get_rank(self.group)
        for sender, message in enumerate(received):
            if sender != rank:
                self.codec.read(shard, message, 1.0, True)
        self.codec.write(shard, total, self.codec.seed(state, rank), self.error_feedback)

"""A strategy from three parts: a codec, a feedback and an exchange."""

from collections.abc import Collection
from typing import Any

import torch.distributed as dist

import aggbench
from aggbench import Aggregation, Bucket, Codec, codecs, exchanges
from aggbench.errors import InputError, flag
from aggbench.feedback import ErrorFeedback, Feedback

# From the cheapest down.
_EXCHANGES = (exchanges.AllReduce, exchanges.Sharded, exchanges.AllGather)


class CompressedAggregation(Aggregation):
    """Each rank sends a compressed gradient, and keeps what was lost for its next message.

        residual = decay · residual + gradient                                 (the feedback)
        message = encode(residual),  residual = residual − decode(message)     (the codec)
        result = the mean of all ranks' decode(message)                        (the exchange)

    The residual is a float32 copy of the model, or float64 for a float64 model. The ops are `avg`,
    `sum` and `custom_avg`.

    If any rank's gradient has an infinity or a NaN, every rank gets NaN for that bucket and drops
    its residual. So a gradient scaler skips the step everywhere.

    Error feedback is from [Karimireddy et al., 2019](https://arxiv.org/abs/1901.09847).

    Args:
        codec: the compressor. Its messages may differ in size from rank to rank.
        error_feedback: whether to keep the residual, or a part from `aggbench.feedback`.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        decay: multiplies the residual in each exchange. Below 1, old errors fade, and the running
            mean no longer reaches the true one.
        then: a codec, or its spec, that encodes the values of the message again; see
            `aggbench.codecs.Chain`.
        exchange: a part from `aggbench.exchanges`; by default the cheapest that suits the codec.
        group: the process group; by default all ranks.

    Attributes:
        codec: the compressor. It may be changed between calls.
        error_feedback: whether the residual is kept. It may be changed between calls.
        _agg_feedback: the feedback part, for a subclass to use or to override.
        _agg_exchange: the exchange part, likewise.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> strategy = aggbench.CompressedAggregation(aggbench.codecs.TopK(0.5))
        >>> strategy.agg_grad()(model)
        >>> model.weight.grad
        tensor([[ 0., -4.,  0.,  3.]])
        >>> strategy.state_dict()["grads"]["parameters"]["weight"]["residual"]
        tensor([[1., 0., 2., 0.]])
    """

    ops: Collection[str] = ("avg", "sum", "custom_avg")
    target = "grads"

    def __init__(
        self,
        codec: Codec,
        error_feedback: bool | Feedback = True,
        use_cuda: bool = False,
        *,
        decay: float = 1.0,
        then: Any = None,
        exchange: exchanges.Exchange | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        if not isinstance(codec, Codec):
            raise InputError(f"codec must be an instance of aggbench.Codec, not {codec!r}")
        if then is not None:
            codec = codecs.Chain(codec, aggbench.create_codec("then", then))
        self.__feedback = _feedback(error_feedback, decay)
        self.codec, self.error_feedback = codec, self.__feedback.keeps_residual
        self.__given_exchange = exchange
        self.__chosen = codec, type(self.__feedback), _exchange(exchange, codec, self.__feedback)
        self.claims = self.claims or self._agg_feedback.claims(codec)
        self.warmup = self.warmup or getattr(codec, "warmup", 0)

    @property
    def _agg_feedback(self) -> Feedback:
        if bool(self.error_feedback) == self.__feedback.keeps_residual:
            return self.__feedback
        return ErrorFeedback() if self.error_feedback else Feedback()

    @property
    def _agg_exchange(self) -> exchanges.Exchange:
        codec, feedback = self.codec, self._agg_feedback
        if self.__chosen[0] is not codec or self.__chosen[1] is not type(feedback):
            self.__chosen = codec, type(feedback), _exchange(self.__given_exchange, codec, feedback)
        return self.__chosen[2]

    @property
    def _agg_elementwise(self) -> bool:  # type: ignore[override]
        parts = type(self.codec), type(self._agg_feedback), type(self._agg_exchange)
        return parts == (codecs.Half, Feedback, exchanges.AllReduce)

    @property
    def _agg_ignores_shapes(self) -> bool:  # type: ignore[override]
        homes = (type(part).__module__ for part in (self._agg_feedback, self._agg_exchange))
        return self.codec.ignores_shapes and all(home.startswith("aggbench.") for home in homes)

    def _agg_bucket(self, bucket: Bucket, op: str) -> Any:
        return self._agg_exchange.run(
            bucket, self.codec, self._agg_feedback, 1 / bucket.divisor(op)
        )


def _feedback(given: bool | Feedback, decay: float) -> Feedback:
    if not isinstance(given, Feedback) and flag("error_feedback", given):
        return ErrorFeedback(decay)
    if decay != 1 and isinstance(given, Feedback):
        raise InputError(f"decay belongs to the feedback: pass it to {type(given).__name__}")
    if decay != 1:
        raise InputError("decay shrinks the residual, and there is none: add error_feedback=true")
    return given if isinstance(given, Feedback) else Feedback()


def _exchange(given: Any, codec: Codec, feedback: Feedback) -> exchanges.Exchange:
    if given is None:
        return next(each() for each in _EXCHANGES if each().suits(codec, feedback))
    if not isinstance(given, exchanges.Exchange):
        raise InputError(f"exchange must be an instance of exchanges.Exchange, not {given!r}")
    if not given.suits(codec, feedback):
        raise InputError(
            f"the exchange {type(given).__name__} does not work with {type(codec).__name__} and "
            f"{type(feedback).__name__}: leave exchange out"
        )
    return given

"""Pretrained models from `transformers`."""

from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

from aggbench.errors import InputError, summarize

_BATCH, _TOKENS = 2, 64


def find(name: str) -> tuple[Any, Any]:
    """The model's class and its configuration. Code from the hub is never run."""
    try:
        import transformers
    except ImportError:
        raise InputError(
            'hf: models need transformers: in the clone of aggbench, run pip install ".[hf]"'
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = (getattr(transformers, kind, None) for kind in config.architectures or [])
        cls = next(filter(None, named), None) or transformers.MODEL_MAPPING[type(config)]
    except Exception as error:
        reason = summarize(error).splitlines()[0]
        raise InputError(
            f"cannot load hf:{name} ({reason}): check the name and the connection"
        ) from None
    if cls.main_input_name not in ("input_ids", "pixel_values"):
        raise InputError(
            f"hf:{name} takes {cls.main_input_name}, and only text and images can be made up: "
            "write a file.py:factory that gives it a batch"
        )
    return cls, config


def skeleton(name: str) -> nn.Module:
    """The shapes alone, with no download of weights."""
    cls, config = find(name)
    with torch.device("meta"):
        model: nn.Module = cls(config)
    return model


def _text(name: str, vocabulary: int) -> Tensor:
    """English that is always at hand: the reference pages that Python ships for `help`."""
    from transformers import AutoTokenizer

    text = " ".join(" ".join(topics.values()).split())[:100_000]
    try:
        tokens = AutoTokenizer.from_pretrained(name, trust_remote_code=False)(text)["input_ids"]
    except (OSError, ValueError, TypeError):
        tokens = []
    # A model that comes without a tokenizer reads the bytes.
    return torch.tensor(tokens if len(set(tokens)) > _TOKENS else list(text.encode())) % vocabulary


def _loss(text: Tensor | None, model: Any, seed: int) -> Tensor:
    generator, config = torch.Generator().manual_seed(seed), model.config
    if text is None:
        side = getattr(config, "image_size", 224)
        shape = (_BATCH, getattr(config, "num_channels", 3), side, side)
        output = model(torch.randn(shape, generator=generator))
    else:
        length = min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS))
        starts = torch.randint(len(text) - length, (_BATCH, 1), generator=generator)
        tokens = text[starts + torch.arange(length)]
        if model.get_output_embeddings() is not None:
            return model(tokens, labels=tokens).loss
        output = model(tokens)
    scores = output[0].flatten(0, -2)
    labels = torch.randint(scores.shape[1], (len(scores),), generator=generator)
    return nn.functional.cross_entropy(scores, labels)


def load(name: str) -> tuple[nn.Module, Callable[[nn.Module, int], Tensor]]:
    cls, config = find(name)
    model = cls.from_pretrained(name, config=config).float().train()
    reads_text = cls.main_input_name == "input_ids"
    text = _text(name, model.get_input_embeddings().num_embeddings) if reads_text else None
    return model, partial(_loss, text)

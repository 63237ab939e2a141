"""The task `hf:NAME`: a causal language model from `transformers` learns a text."""

import hashlib
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from aggbench import files
from aggbench.bench.models.pretrained import find
from aggbench.bench.train import text
from aggbench.bench.train.task import Task
from aggbench.errors import InputError, summarize

_CONTEXT, _VALIDATION_WINDOWS, _FEWEST_WINDOWS = 128, 64, 20
# Every rank tokenizes the text, at about a megabyte a second.
_MOST_CHARACTERS, _MOST_FILE_BYTES = 2**21, 2**28
_STEPS, _BATCH_SIZE = 200, 4
_FINE_TUNING_LR, _LORA_LR, _FROM_SCRATCH_LR = 5e-5, 5e-4, 1e-3


def _is_bare(name: str) -> bool:
    """Whether it is a configuration's file, or a folder with one and no weights."""
    if not (path := Path(name)).is_dir():
        return path.is_file()
    return not any(each.suffix in (".safetensors", ".bin") for each in path.iterdir())


def _model(name: str) -> nn.Module:
    cls, config = find(name)
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # An encoder such as BERT has a causal head too, under which it would see the next token.
    sees_ahead = "is_decoder" in vars(config) and hasattr(config, "type_vocab_size")
    if causal is None or (config.architectures and cls is not causal) or sees_ahead:
        raise InputError(
            f"hf:{name} is no causal language model: for another kind, write a file.py:factory"
        )
    config.use_cache = False
    try:
        if _is_bare(name):
            model: nn.Module = AutoModelForCausalLM.from_config(config)
        else:
            model = causal.from_pretrained(name, config=config)
    except Exception as error:
        raise InputError(
            f"cannot load hf:{name} ({summarize(error).splitlines()[0]}): check the name and the "
            "connection, or for random weights give the path of its config.json"
        ) from None
    return model.float()


def _with_lora(model: Any, name: str, rank: int) -> nn.Module:
    if find_spec("peft") is None:
        raise InputError("--lora-rank needs peft: run pip install peft")
    if _is_bare(name):
        raise InputError(f"hf:{name} has no weights for LoRA to adapt: leave out --lora-rank")
    import peft

    # GPT-2 keeps its matrices transposed.
    is_transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=is_transposed
    )
    adapted: nn.Module = peft.get_peft_model(model, config)
    return adapted


def _tokens(name: str, content: str, vocabulary: int) -> Tensor:
    """A model that comes without a tokenizer reads the bytes."""
    from transformers import AutoTokenizer

    if (path := Path(name)).exists() and not any(path.glob("tokenizer*")):
        tokens = [*content.encode()]
    else:
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            cause = summarize(error).splitlines()[0]
            raise InputError(
                f"cannot load the tokenizer of hf:{name} ({cause}): write a file.py:factory"
            ) from None
        tokens = tokenizer(content, add_special_tokens=False)["input_ids"]
    if (largest := max(tokens, default=0)) >= vocabulary:
        raise InputError(
            f"the text has the token {largest}, and hf:{name} knows {vocabulary}: raise its "
            "vocab_size, or put its tokenizer in its folder"
        )
    return torch.tensor(tokens, dtype=torch.int64)


def _own_loss(output: Any, _: Any) -> Tensor:
    loss: Tensor = output.loss
    return loss


def make(name: str, path: Path | None, lora_rank: int | None) -> tuple[Task, str]:
    """The task, and a hash of its text."""
    content = files.read_text(path, _MOST_FILE_BYTES) if path else text.read(None).decode()
    content, model = content[:_MOST_CHARACTERS], _model(name)
    tokens = _tokens(name, content, model.get_input_embeddings().num_embeddings)  # type: ignore[operator]
    length = min(_CONTEXT, getattr(model.config, "max_position_embeddings", _CONTEXT))
    if (count := len(tokens) // length) < _FEWEST_WINDOWS:
        raise InputError(
            f"{path} has {len(tokens):,} tokens: give --data a text of at least "
            f"{_FEWEST_WINDOWS * length:,}"
        )
    windows = text.split(tokens[: count * length].view(count, length), _VALIDATION_WINDOWS)
    train, validation = ([{"input_ids": row, "labels": row} for row in part] for part in windows)
    lr = _FROM_SCRATCH_LR if _is_bare(name) else _FINE_TUNING_LR
    if lora_rank:
        model, lr = _with_lora(model, name, lora_rank), _LORA_LR
    optimizer = partial(torch.optim.AdamW, lr=lr)
    task = Task(model, train, validation, _own_loss, optimizer, _STEPS, _BATCH_SIZE)
    return task, hashlib.sha256(content.encode()).hexdigest()

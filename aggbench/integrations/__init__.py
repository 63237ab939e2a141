"""A strategy in one line under Transformers' `Trainer`, Accelerate or Lightning.

Each of the modules `transformers`, `accelerate` and `lightning` imports its own library, which is
an optional extra.
"""

from importlib import import_module
from typing import Any

__all__: list[str] = []  # Or `import *` would need all three libraries.


def __getattr__(name: str) -> Any:
    if name in ("accelerate", "lightning", "transformers"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""A number for each dtype, the same on all ranks, for the headers of calls and messages."""

import torch

DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}

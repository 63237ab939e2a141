"""Compiles each kernel for a GPU that is not there, with the arguments of its real launches."""

import pkgutil
import re
import sys
from importlib import import_module

import torch

from aggbench import codecs
from aggbench.kernels import block_topk, blocks, dct, dense, dispatch, flags, gpu, hadamard, sparse


def launch_all(device="cpu"):
    data = torch.randn(8192, device=device)
    indices = torch.arange(9, dtype=torch.int32, device=device)
    sparse.take(data, indices, True)
    sparse.scatter_add(data, indices, data[:9], 1)
    sparse.top_k(data, 90)
    block_topk.choose(data, (block_topk.Run(2, 4096, 9),), True)
    hadamard.rotate(data, data, indices[:1], True)
    dct.transform(data, data, (dct.Matrix(128, 64, 64, 64),), False)
    message = torch.zeros(10_000, dtype=torch.uint8, device=device)
    for values, seed in ((data[:5000], None), (data.bfloat16()[:5000], 1)):
        flags.fill_unless_set(values, message[0] > 0, 0)
        dense.accumulate(data[:5000], [values], 1)
        dense.weighted_sum([values], [data, data], [1, 2])
        for codec in (codecs.Sign(), codecs.QSGD(8 if seed else 2), codecs.FP8()):
            round_trip(codec, values, message, seed)
    for codec in (codecs.Codebook(), codecs.EDEN()):
        round_trip(codec, values[:4096], message, seed)
    return sparse.above(data[:1], 0)


def round_trip(codec, values, message, seed):
    codec._kernels.encode(values, part := blocks.Part(message, len(values)), codec.bits, seed, True)
    codec._kernels.decode(values, part, codec.bits, 1, True)


def compile_all(architecture):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    def compile_instead(kernel, *args, grid, warmup, **options):
        # Triton's own steps, which specialize a kernel for its arguments' alignment.
        backend = make_backend(target := GPUTarget("cuda", architecture, 32))
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        settings, *source = kernel._pack_args(backend, options, *bind(*args, **options))
        code = triton.compile(ASTSource(kernel, *source), target, vars(settings)).asm
        assert code["cubin"]
        if kernel.__name__ in ("_accumulate", "_weighted_sum"):
            assert "ld.global.b16" not in code["ptx"], "aligned layers must be loaded as vectors"
        compiled.add(kernel)
        if kernel.__name__ == "_count":
            args[4].zero_()  # Its caller reads the counts.

    JITFunction.run, compiled = compile_instead, set()
    with dispatch.using(dispatch.AS_IF_GPU):
        launch_all()
    names = [each.name for each in pkgutil.iter_modules(gpu.__path__, f"{gpu.__name__}.")]
    found = [value for name in names for value in vars(import_module(name)).values()]
    kernels = {value for value in found if isinstance(value, JITFunction)}
    bodies = " ".join(kernel.src.split("(", 1)[1] for kernel in kernels)
    called = {kernel for kernel in kernels if re.search(rf"\b{kernel.__name__}\(", bodies)}
    assert kernels == compiled | called


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))

"""Compiles each kernel for a GPU that is not there, with the arguments of its real launches."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from aggbench.kernels import gpu, qsgd, sparse

compiled = set()


def compile_instead(kernel, *args, grid, warmup, **options):
    given = list(zip(kernel.params, args, strict=True))
    signature = {p.name: "constexpr" if p.is_constexpr else mangle_type(arg) for p, arg in given}
    constants = {p.name: arg for p, arg in given if p.is_constexpr}
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    assert triton.compile(ASTSource(kernel, signature, constants), target, options).asm["cubin"]
    compiled.add(kernel)


def launch_all():
    data, message = torch.randn(9000), torch.zeros(10_000, dtype=torch.uint8)
    indices = torch.arange(9, dtype=torch.int32)
    gpu.fill.fill_unless_set(data, torch.tensor(True), 0)
    gpu.sparse.take(data, indices, True)
    gpu.sparse.scatter_add(data, indices, data[:9], 1)
    gpu.selection.top_k(data, 90, *sparse.plan_search(len(data), 90))
    gpu.sign.encode(data, message, True)
    gpu.sign.decode(data, message, 1, True)
    for bits, counter in ((2, None), (8, qsgd.counter_of(1))):
        gpu.qsgd.encode(data, message, bits, counter, True)
        gpu.qsgd.decode(data, message, bits, 1, True)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    launch_all()
    modules = gpu.fill, gpu.sparse, gpu.selection, gpu.sign, gpu.qsgd
    kernels = {k for m in modules for k in vars(m).values() if isinstance(k, JITFunction)}
    inlined = {k for k in kernels if any(f"{k.__name__}(" in c.src for c in compiled)}
    assert kernels == compiled | inlined

"""Fills the cache of kernels once, which every rank of every worker would otherwise do."""

from aggbench.bench.compiling import compile_kernels
from aggbench.launcher.pool import Pool

if __name__ == "__main__":
    pool = Pool(2, "shm", 300, threads=1)
    try:
        compile_kernels(pool, ["float32", "float64", "float16", "bfloat16"])
    finally:
        pool.kill()

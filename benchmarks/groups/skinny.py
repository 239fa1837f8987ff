"""The GEMMs of decoding: few rows on large weights, named M×N×K, against cuBLAS."""

import functools

from benchmarks.groups.gemm import measure
from benchmarks.results import Cases

CASES: Cases = {
    f"nt {m}x{n}x{k}": functools.partial(measure, layout="nt", m=m, n=n, k=k)
    for n, k in ((14336, 4096), (4096, 14336))
    for m in (1, 16, 128)
}

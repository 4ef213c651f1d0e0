"""The vector width of the processor that code is compiled for."""

import os

from numba import config
from numba.core.codegen import get_host_cpu_features


def _detect_vector_bits() -> int:
    # LLVM splits or joins vectors as the processor requires, so any width is correct on any CPU.
    if requested := os.environ.get("SEPARA_VECTOR_BITS"):
        if requested not in ("128", "256", "512"):
            raise ValueError(f"SEPARA_VECTOR_BITS must be 128, 256 or 512; got {requested!r}.")
        return int(requested)
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return 512 if "+avx512bw" in features else 256 if "+avx2" in features else 128


VECTOR_BITS = _detect_vector_bits()

# Four queries' accumulators must stay in registers: 16 of AVX-512's 32, or 8 of the others' 16.
PANEL_BYTES = VECTOR_BITS // 8 * (4 if VECTOR_BITS == 512 else 2)
TILE_QUERIES = 4

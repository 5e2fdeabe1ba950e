"""The processor that Numba compiles for, and the register tile that suits it."""

from typing import Literal, NamedTuple

from numba import config
from numba.core.registry import cpu_target


class Target(NamedTuple):
    name: str
    lanes: int  # fp32 values in a vector register
    registers: int
    # The instruction for 16-bit integer products, if there is one that beats float32's.
    integer_product: Literal["vpdpwssd", "vpmaddwd"] | None = None


def _detect() -> Target | None:
    # Numba's view, not the host's, so NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can narrow it.
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    present = set(features.split(","))
    if triple.startswith(("aarch64", "arm64")):
        return Target("NEON", lanes=4, registers=32)
    if {"+avx512f", "+avx512bw"} <= present:
        # Without VNNI, a product and an add fill the two ports that two float32 ones would.
        return Target("AVX-512", 16, 32, "vpdpwssd" if "+avx512vnni" in present else None)
    if {"+avx2", "+fma", "+f16c"} <= present:
        return Target("AVX2", 8, 16, "vpdpwssd" if "+avxvnni" in present else "vpmaddwd")
    return None


_detected = _detect()
if _detected is None:
    raise ImportError("the tuned kernels need a processor with AVX2, AVX-512 or NEON")
if config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")
TARGET: Target = _detected
# A tile's accumulators fill three quarters of the registers.
TILE_ROWS = 6
PANEL_WIDTH = TARGET.lanes * TARGET.registers // 8

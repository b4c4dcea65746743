"""FP8 (E4M3) codes, with a scale for each group or row."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.matmul.codec import (
    PAIRS,
    SPREAD_HALF,
    Codec,
    Ptx,
    Register,
    float16_pair,
    join_fields,
    split_fields,
)

# A code's bits, moved to bits 4 to 10 and 15, spell a bfloat16 that is its value times 2**-120. Making up for all of
# that in the scale would overflow from a scale of 256.
_HEADROOM = 40
_FACTOR_EXPONENT = 127 + 120 - _HEADROOM
_SIGN_EXTEND = (0x9180, 0xB3A2)
"""The byte permutations that widen the first or the last two bytes to 16 bits each."""


class Fp8(Codec):
    remaining_factor = 2.0**_HEADROOM

    def encode(self, codes: jax.Array) -> jax.Array:
        return join_fields(codes.reshape(*codes.shape[:-2], -1), 8)

    def decode(self, words: jax.Array) -> jax.Array:
        return e4m3_values(split_fields(words, 8)).reshape(*words.shape[:-1], PAIRS, 2)

    def decode_each(self, words: jax.Array) -> tuple[list[jax.Array], float]:
        # By way of float16, because GPUs before Ada have no instruction that converts FP8.
        even = float16_pair((words << 7) & 0x3F803F80, words << 8)
        odd = float16_pair((words >> 1) & 0x3F803F80, words)
        return [even[0], odd[0], even[1], odd[1]], 2.0**8

    def expand_pair(self, ptx: Ptx, words: Sequence[Register], pair: int, zeros: Register | None) -> Register:
        word, place = divmod(pair, 2)
        widened = ptx("prmt.b32", words[word], 0, _SIGN_EXTEND[place])
        return ptx("and.b32", ptx("shl.b32", widened, 4), 0x87F087F0)

    def expand_scale(self, ptx: Ptx, words: Sequence[Register], index: int) -> Register:
        factor = (_FACTOR_EXPONENT << 7) * 0x10001
        if not words:
            return factor
        if self.packing.scale_type == "bfloat16":
            word, half = divmod(index, 2)
            return ptx("mul.rn.bf16x2", ptx(SPREAD_HALF[half], words[word]), factor)
        scale = ptx("mul.rn.f32", words[index], _FACTOR_EXPONENT << 23)
        return ptx("cvt.rn.bf16x2.f32", scale, scale)


def e4m3_values(codes: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(codes.astype(jnp.uint8), jnp.float8_e4m3fn).astype(jnp.float32)

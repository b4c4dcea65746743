"""NVFP4: E2M1 codes, with an E4M3 scale for each 16 and a float32 one for the row. The codes lie as MXFP4's do."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.matmul import mxfp4
from pallas_kernels.matmul.codec import AND_OR, PAIRS, SPREAD_HALF, Codec, Ptx, Register
from pallas_kernels.matmul.fp8 import e4m3_values

# An expanded code is its value times 2**-126. With this much of that left over, the exponents of all scales lie between
# 192 and 223. So a byte holds five bits of exponent and three of mantissa, and no scale is subnormal.
_HEADROOM = 40
_SCALE_BIAS = (126 - _HEADROOM - 192) * 8
_SCALE_TOP_BITS = (192 << 7) * 0x10001
_CODE_BITS = 0x81C081C0


class Nvfp4(Codec):
    remaining_factor = 2.0**_HEADROOM

    def encode(self, codes: jax.Array) -> jax.Array:
        pairs = codes.reshape(*codes.shape[:-2], 4, 4, 2)
        return mxfp4.place_codes(pairs[..., 0] | pairs[..., 1] << 16)

    def decode(self, words: jax.Array) -> jax.Array:
        return 0.5 * mxfp4.doubled_values(words[..., None]).reshape(*words.shape[:-1], PAIRS, 2).astype(jnp.float32)

    def decode_each(self, words: jax.Array) -> tuple[list[jax.Array], float]:
        return mxfp4.decode_each(words)

    def decode_scales(self, stored: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type((stored.astype(jnp.int32) - _SCALE_BIAS) << 20, jnp.float32)

    def expand_pair(self, ptx: Ptx, words: Sequence[Register], pair: int, zeros: Register | None) -> Register:
        word = words[pair // 4]
        match pair % 4:
            case 0:
                return ptx("and.b32", ptx("shl.b32", word, 6), _CODE_BITS)
            case 1:
                return ptx("and.b32", ptx("shl.b32", word, 2), _CODE_BITS)
            case 2:
                return ptx("and.b32", ptx("shf.r.wrap.b32", word, word, 4), _CODE_BITS)
        return ptx(AND_OR, ptx("shr.u32", word, 8), 0x00400040, ptx("and.b32", word, 0x81808180))

    def expand_scale(self, ptx: Ptx, words: Sequence[Register], index: int) -> Register:
        """Bytes 0 and 2 of a word expand together, and so do bytes 1 and 3."""
        word, byte = divmod(index, 4)
        moved = ptx("shr.u32" if byte % 2 else "shl.b32", words[word], 4)
        return ptx(SPREAD_HALF[byte // 2], ptx(AND_OR, moved, 0x0FF00FF0, _SCALE_TOP_BITS))


def normalise(codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Bytes of codes, and their scales as stored. Those are positive, so the codes take on a sign or a zero."""
    values = e4m3_values(scales)
    of_byte = jnp.repeat(values, 8, axis=1)
    codes = jnp.where(of_byte == 0, 0, jnp.where(of_byte < 0, codes ^ 0x88, codes))
    stored = (lax.bitcast_convert_type(jnp.abs(values), jnp.int32) >> 20) + _SCALE_BIAS
    return codes, jnp.maximum(stored, 0).astype(jnp.uint8)

"""Unique names that are also legal in C++."""

import re
from collections.abc import Iterable

_RESERVED_WORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept
const consteval constexpr constinit const_cast continue decltype default delete do double
dynamic_cast else enum explicit export extern false float for friend goto if inline int long main
mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
register reinterpret_cast requires return short signed sizeof static static_assert static_cast
struct switch template this thread_local throw true try typedef typeid typename union unsigned
using virtual void volatile while xor xor_eq
half nv_bfloat16 uchar uint ushort int64_t uint64_t CUtensorMap ts min max abs NULL NAN INFINITY
linux unix assert errno
char8_t char16_t char32_t wchar_t co_await co_return co_yield typeof offsetof
__nv_fp8_e4m3 __nv_fp8_e5m2 inf nan None True False threadIdx blockIdx blockDim gridDim warpSize
"""
_MATHS_WORDS = """
expf exp2f exp10f expm1f logf log2f log10f log1pf sqrtf rsqrtf erff fabsf sinf cosf tanf asinf acosf
atanf atan2f sinhf coshf tanhf floorf ceilf truncf nearbyintf powf fmodf copysignf
"""
MATHS_FUNCTIONS = frozenset(_MATHS_WORDS.split())
_RESERVED = frozenset(_RESERVED_WORDS.split()) | MATHS_FUNCTIONS


class GivenId(str):
    """An id that the compiler made up, because the program gave none."""


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def fresh(self, hint: str) -> str:
        """`hint`, made legal and different from every earlier name."""
        base = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):x}", hint)
        base = re.sub(r"[^A-Za-z0-9]+", "_", base).lstrip("_") or "unnamed"
        if base in _RESERVED or base[0].isdigit() or base.startswith(("TS_", "CUDART_")):
            base = f"the_{base}"
        name, count = base, 1
        while name in self._taken:
            count += 1
            name = f"{base}{count}"
        self._taken.add(name)
        return name

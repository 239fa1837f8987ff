"""Element types, by the names that torch and TVM share."""

BYTES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "uint16": 2,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "uint64": 8,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}
# As the printer spells them.
C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "ushort",
    "int32": "int",
    "uint32": "uint",
    "int64": "int64_t",
    "uint64": "uint64_t",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "float16": "half",
    "bfloat16": "nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
HALF_FLOATS = ("float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
# These are storage only: they convert to and from float32, and to nothing else.
NARROW_FLOATS = (*HALF_FLOATS, *FP8)


def working_dtype(dtype: str) -> str:
    """The type in which values of this one are combined."""
    return dtype if BYTES[dtype] >= 4 else "float32" if is_float(dtype) else "int32"


def is_float(dtype: str) -> bool:
    return "float" in dtype

"""C++ names that the generator and the toolchains' stand-in headers both define."""

#: The integer type of each width, less its `signed` or `unsigned`.
C_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}

#: Names that C++ written for TileLang takes for granted, and their definitions.
SHORTHANDS = {
    "half_t": "using half_t = __half;",
    "bfloat16_t": "using bfloat16_t = __nv_bfloat16;",
    "uint": "typedef unsigned uint;",
    "ushort": "typedef unsigned short ushort;",
    "uchar": "typedef unsigned char uchar;",
    "TL_DEVICE": "#define TL_DEVICE __device__ __forceinline__",
}

"""The names that the CUDA plugin adds to `tilecore.language`: hand-scheduled Hopper code, and packed pairs."""

from tilecore_cuda.language import barriers, launches, overlap, pairs

INTRINSICS: dict[str, object] = barriers.NAMES | launches.NAMES | overlap.NAMES | pairs.NAMES

__all__ = ["INTRINSICS"]

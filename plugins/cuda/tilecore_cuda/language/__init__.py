"""The names that the CUDA plugin adds to `tilecore.language`, for hand-scheduled Hopper code."""

from tilecore_cuda.language import barriers, launches, overlap

INTRINSICS: dict[str, object] = barriers.NAMES | launches.NAMES | overlap.NAMES

__all__ = ["INTRINSICS"]

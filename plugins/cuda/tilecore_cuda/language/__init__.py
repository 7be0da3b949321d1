"""The names that the CUDA plugin adds to `tilecore.language`, for hand-scheduled Hopper code."""

from tilecore_cuda.language import asynchronous, barriers, clusters, handles, launches

INTRINSICS: dict[str, object] = barriers.NAMES | launches.NAMES | asynchronous.NAMES | clusters.NAMES | handles.NAMES

__all__ = ["INTRINSICS"]

"""Prints WGSL: `module` for a launch, `statements` and `atomics` for its body, and `writer` for values and memory."""

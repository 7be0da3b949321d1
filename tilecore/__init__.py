"""tilecore: a plugin-architecture compiler for tile kernels."""

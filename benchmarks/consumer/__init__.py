"""The headline GEMMs and attentions, in tiles that fit the 99 KB of shared memory that a consumer GPU gives a block."""

"""From a backward graph to launches: which block owns what, in tiles of what size, as which statements."""

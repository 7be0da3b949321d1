"""The suite `rows`: sorts, top-k, argmax and running sums along the rows of a float32 matrix."""

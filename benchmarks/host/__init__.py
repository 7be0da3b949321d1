"""Kernels that people write for a GPU or for a language model, and then run on the CPU."""

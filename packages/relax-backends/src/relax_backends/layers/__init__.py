"""The parts of a decoder that the fast path runs with its own kernels."""

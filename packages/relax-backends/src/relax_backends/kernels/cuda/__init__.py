"""The kernels for GPUs, in Triton. No length is compiled in, so each is compiled once for a model."""

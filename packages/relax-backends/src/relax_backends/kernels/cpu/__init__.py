"""The float32 kernels for CPUs, compiled with numba."""

"""Support for JIT-compiled kernels. Every use of Numba's internals is in this package."""

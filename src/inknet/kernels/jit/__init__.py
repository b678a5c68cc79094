"""The JIT compiler and runtime: the only code that uses Numba internals or raw addresses."""

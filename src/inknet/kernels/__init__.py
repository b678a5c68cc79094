"""Compiled loops over arrays: no files, no printing, no checks."""

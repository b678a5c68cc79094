"""Layers, the Model that holds them, and its files."""

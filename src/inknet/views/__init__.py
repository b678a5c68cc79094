"""Plots, text descriptions and worked examples."""

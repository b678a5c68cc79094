"""Foreground detection and segmentation of an image into lines and glyphs."""

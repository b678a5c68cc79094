"""From glyphs to text, and the bundled reader."""

"""Training material for the bundled reader, made by code alone."""

"""The network of *Make Your Own Neural Network*, exact and fast, and a reader of digits."""

import lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the public names. Each is imported on first use, which keeps commands fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Type aliases."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type FloatArray = NDArray[np.float32]
type IntArray = NDArray[np.int64]
type Shape = tuple[int, ...]  # (features,), (height, width) or (height, width, channels)

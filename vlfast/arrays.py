"""Arrays of indices, which every layer passes around."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.integer]

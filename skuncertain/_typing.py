"""Names for the types that recur in signatures."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
RandomState: TypeAlias = int | np.random.RandomState | None

# Rows in any container: an array, a list, a frame, a dict of arrays, a Dataset.
Data: TypeAlias = Any
# scikit-learn and skorch publish no types.
Estimator: TypeAlias = Any

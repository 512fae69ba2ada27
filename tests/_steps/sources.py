import numpy as np

from skuncertain._steps.block import Block
from skuncertain._steps.chain import Source


class Echo(Source):
    """Gives its rows as log-probabilities, two at a time."""

    def blocks(self, X):
        for start in range(0, len(X), 2):
            yield Block(np.asarray(X[start : start + 2], float))

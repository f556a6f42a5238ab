"""Programs written for GSP-RL seed it with `np.random.seed`."""

import numpy as np


def global_generator() -> np.random.Generator:
    """It draws from numpy's global stream, with algorithms whose cost does not grow with the population."""
    return np.random.Generator(np.random.mtrand.get_bit_generator())

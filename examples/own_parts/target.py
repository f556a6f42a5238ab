"""Each robot tells its speed, and all predict the payload's.

train-swarm --custom-message examples/own_parts/target.py:own_speed \\
    --custom-target examples/own_parts/target.py:payload_speed
"""

import numpy as np


def own_speed(readings):
    return readings[:, 2:4].mean(dim=1) / 10


def payload_speed(step):
    """As a share of the top speed, 0.1 m/s."""
    return np.linalg.norm(step.payload_velocity, axis=1) / 0.1

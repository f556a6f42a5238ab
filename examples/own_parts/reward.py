"""Pay for each metre gained: train-swarm --custom-reward examples/own_parts/reward.py:progress"""

PAYLOAD_TO_GOAL = 6


def progress(observation, action, step, weight=100.0):
    gained = observation[..., PAYLOAD_TO_GOAL] - step.observation[..., PAYLOAD_TO_GOAL]
    return step.reward + weight * gained

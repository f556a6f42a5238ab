"""Four numbers in place of 31: train-swarm --custom-observation examples/own_parts/observation.py:compass"""

import torch


def compass(readings):
    goal_bearing, wheels = readings[:, 1:2] * (torch.pi / 180), readings[:, 2:4]
    return torch.cat([goal_bearing.sin(), goal_bearing.cos(), wheels / 10], dim=1)

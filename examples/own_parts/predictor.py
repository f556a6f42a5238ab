"""A convolution over time: train-swarm --custom-predictor examples/own_parts/predictor.py:Convolution"""

from torch import nn


class Convolution(nn.Module):
    def __init__(self, steps, heard, outputs, channels=16):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(heard, channels, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(steps * channels, outputs)
        )

    def forward(self, window):
        return self.layers(window.transpose(1, 2))

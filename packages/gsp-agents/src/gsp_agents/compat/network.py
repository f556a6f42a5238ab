"""What GSP-RL's networks share: a device, an optimizer, and files named after them."""

import os
from pathlib import Path

import torch
from torch import nn

from gsp_agents.compat import checkpoints
from gsp_agents.compat.checkpoints import Checkpoint
from gsp_agents.storage import PathLike

_WEIGHT_DECAY = 1e-4


class Network(nn.Module):
    name: str
    optimizer: torch.optim.Optimizer
    gsp_rl_bound: float | None = None
    """GSP-RL trains a predictor's actor with the policy's action bound, and does not save it. This is that bound."""
    _shared_name = False

    def save_checkpoint(self, path: PathLike, intention: bool = False) -> None:
        """`intention` marks a predictor's file."""
        checkpoints.save(self.checkpoint_files(path, intention))

    def load_checkpoint(self, path: PathLike, intention: bool = False) -> None:
        checkpoints.load(self.checkpoint_files(path, intention))

    def checkpoint_files(self, path: PathLike, intention: bool) -> list[Checkpoint]:
        file = Path(f"{os.fspath(path)}_{self.name}{'_intention' if intention else ''}")
        return [Checkpoint(file, self, getattr(self, "optimizer", None), self._shared_name, self.gsp_rl_bound)]

    def _setup(self, lr: float | None) -> None:
        """Moves the layers to the device and, given a learning rate, creates the optimizer."""
        self.device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        self.to(self.device)
        if lr is not None:
            self.lr = float(lr)
            self.optimizer = torch.optim.Adam(self.parameters(), self.lr, weight_decay=_WEIGHT_DECAY, fused=True)

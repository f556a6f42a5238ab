"""What GSP-RL's networks share: a device, an optimizer, and files named after them."""

import os
from pathlib import Path

import torch
from torch import nn

from gsp_agents.compat import checkpoints
from gsp_agents.compat.checkpoints import Part
from gsp_agents.storage import PathLike

_WEIGHT_DECAY = 1e-4


class Network(nn.Module):
    name: str
    optimizer: torch.optim.Optimizer
    implied_bound: float | None = None
    """Set on a predictor's actor: the policy's bound, under which GSP-RL trained it. Our files state the bound."""
    _shared_name = False

    def save_checkpoint(self, path: PathLike, intention: bool = False) -> None:
        """`intention` marks a predictor's file."""
        checkpoints.save(self.parts(path, intention))

    def load_checkpoint(self, path: PathLike, intention: bool = False) -> None:
        checkpoints.load(self.parts(path, intention))

    def parts(self, path: PathLike, intention: bool) -> list[Part]:
        """The files that hold this network."""
        file = Path(f"{os.fspath(path)}_{self.name}{'_intention' if intention else ''}")
        return [Part(file, self, getattr(self, "optimizer", None), self._shared_name, self.implied_bound)]

    def _settle(self, lr: float | None) -> None:
        """Call once the layers exist. Without a rate there is no optimizer."""
        self.device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        self.to(self.device)
        if lr is not None:
            self.lr = float(lr)
            self.optimizer = torch.optim.Adam(self.parameters(), self.lr, weight_decay=_WEIGHT_DECAY, fused=True)

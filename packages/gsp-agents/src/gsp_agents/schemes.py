"""What each `learning_scheme` needs around its update. A custom learner gets the same as the one that it replaces."""

from typing import Literal, NamedTuple

SchemeName = Literal["DQN", "DDQN", "DDPG", "TD3", "RDDPG", "SAC", "QMIX", "IPPO", "MAPPO"]


class Scheme(NamedTuple):
    actions: Literal["discrete", "continuous", "either"]
    exploration: Literal["epsilon", "noise", "sampling"]
    storage: Literal["transitions", "sequences", "teams", "rollouts"]
    widths: tuple[int, ...]
    """Its default hidden layers."""
    is_centralised: bool = False
    """Whether its critic or mixer sees the joint state."""

    @property
    def is_on_policy(self) -> bool:
        return self.storage == "rollouts"


SCHEMES: dict[str, Scheme] = {
    "DQN": Scheme("discrete", "epsilon", "transitions", (64, 128)),
    "DDQN": Scheme("discrete", "epsilon", "transitions", (64, 128)),
    "DDPG": Scheme("continuous", "noise", "transitions", (400, 300)),
    "TD3": Scheme("continuous", "noise", "transitions", (400, 300)),
    "RDDPG": Scheme("continuous", "noise", "sequences", (400, 300)),
    "SAC": Scheme("either", "sampling", "transitions", (256, 256)),
    "QMIX": Scheme("discrete", "epsilon", "teams", (64, 64), is_centralised=True),
    "IPPO": Scheme("either", "sampling", "rollouts", (64, 64)),
    "MAPPO": Scheme("either", "sampling", "rollouts", (64, 64), is_centralised=True),
}

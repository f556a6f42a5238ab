from .config import RewardConfig as RewardConfig
from .config import RewardPart as RewardPart
from .scorer import Rewards as Rewards

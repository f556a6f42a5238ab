"""An actor's settings. The keys are GSP-RL's where it has one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

from gsp_agents.schemes import SCHEMES, Scheme, SchemeName

ATTENTION_HEADS = 8

# These limits are far above any real use. They refuse a typo before it exhausts the machine's memory.
_Width = Annotated[int, Field(ge=1, le=8192)]
_BatchSize = Annotated[int, Field(ge=1, le=2**18)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class LearnerConfig(Settings):
    """Learning"""

    learning_scheme: SchemeName = "DDQN"
    """The learner. DQN, DDQN and QMIX take discrete actions, DDPG, TD3 and RDDPG continuous ones, the rest either."""
    continuous_actions: bool | None = None
    """For IPPO, MAPPO and SAC, in a task that offers both kinds of action. Unset: continuous only for SAC."""
    hidden_sizes: tuple[_Width, ...] | None = Field(None, min_length=1)
    """Widths of the hidden layers. none gives each learner's usual ones, such as GSP-RL's 64 128 for DQN."""
    gamma: float = Field(0.99997, ge=0, le=1)
    """The discount for one step."""
    n_step: int = Field(1, ge=1, le=1000)
    """Rewards to sum before bootstrapping."""
    reward_scale: float = Field(1.0, gt=0)
    """Rewards are multiplied by this for learning. Reported returns are not."""
    lr: float = Field(1e-4, gt=0)
    """Adam's learning rate. TD3's are --alpha and --beta, which train-swarm sets to this unless they are given."""
    alpha: float = Field(1e-3, gt=0)
    """TD3's learning rate for the actor. In train-swarm it follows --lr unless set."""
    beta: float = Field(2e-3, gt=0)
    """TD3's learning rate for the critics. In train-swarm it follows --lr unless set."""
    lr_decay_steps: PositiveInt | None = None
    """Steps over which every learning rate falls linearly to a fiftieth. With none, the rates are constant."""
    lr_decay_episodes: PositiveInt | None = None
    """The same in episodes, if there is no --lr-decay-steps."""
    lr_warmup_steps: int | None = Field(None, ge=0)
    """Steps over which all learning rates rise linearly from 0. Unset: 0, or 100 episodes' worth when fine-tuning."""
    weight_decay: float = Field(1e-4, ge=0)
    """Adam's L2 penalty."""
    max_grad_norm: float | None = Field(None, gt=0)
    """Clip each gradient to this norm."""
    huber: bool = False
    """Fit values with the Huber loss in place of the squared error."""
    batch_size: _BatchSize = 64
    """Robots' transitions in a gradient step, or sequences for RDDPG."""
    learn_every: float = Field(1.0, gt=0)
    """Steps between updates from replay. A step is one decision in one world; 0.5 means two updates a step."""
    mem_size: PositiveInt = 100_000
    """Transitions that the replay buffer holds. Each robot adds one a step."""
    priority_exponent: float = Field(0.0, ge=0, le=1)
    """Above 0, replay is prioritised by this power of the error."""
    importance_exponent: float = Field(0.5, ge=0, le=1)
    """How fully importance weights undo the bias of prioritised replay."""
    replace_target_counter: PositiveInt = 1000
    """Updates between copies to the target network, for DQN, DDQN and QMIX."""
    tau: float = Field(0.005, gt=0, le=1)
    """How far the target networks of DDPG, TD3, RDDPG and SAC move at a time."""
    update_actor_iter: PositiveInt = 2
    """TD3's critic updates for each update of the actor and the targets."""
    sequence_length: int = Field(16, ge=2, le=1000)
    """Steps in a sequence that RDDPG, or PPO with --use-lstm, trains on."""
    burn_in: int = Field(4, ge=0)
    """Steps that only warm RDDPG's memory up, in a sequence that starts mid-episode."""
    initial_temperature: float = Field(0.1, gt=0)
    """SAC's first weight on entropy, which it then learns."""
    target_entropy: float | None = None
    """The entropy that SAC keeps. Unset: minus the size of an action, or 0.3 of a uniform discrete choice's."""
    dueling: bool = False
    """For DQN and DDQN: learn a state's value and its actions' advantages apart. Only the latter see a prediction."""
    mixer_size: _Width = 32
    """The width of QMIX's mixer."""
    compile: bool = True
    """On a CPU, compile acting and whole updates. Custom parts run in torch either way."""
    cuda_graphs: bool = True
    """On a GPU, replay updates from CUDA graphs."""

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.learning_scheme]

    @property
    def continuous(self) -> bool:
        """The kind of action to ask for, in a task that offers both."""
        if self.scheme.actions != "either":
            return self.scheme.actions == "continuous"
        return self.learning_scheme == "SAC" if self.continuous_actions is None else self.continuous_actions

    @property
    def flat_actions(self) -> bool:
        """Whether the learner scores each combination of a MultiDiscrete task's entries as one action."""
        return self.scheme.actions == "discrete" or (self.learning_scheme == "SAC" and not self.continuous)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.hidden_sizes or self.scheme.widths

    @field_validator("learning_scheme", mode="before")
    @classmethod
    def _any_case(cls, scheme: object) -> object:
        return scheme.upper() if isinstance(scheme, str) else scheme

    @model_validator(mode="after")
    def _check_learner(self) -> Self:
        if self.mem_size < self.batch_size and not self.scheme.is_on_policy:
            raise ValueError(f"mem_size ({self.mem_size}) is less than batch_size ({self.batch_size}).")
        if self.burn_in >= self.sequence_length and not self.scheme.is_on_policy:
            raise ValueError(f"burn_in ({self.burn_in}) leaves nothing of sequence_length ({self.sequence_length}).")
        return self


class PpoConfig(Settings):
    """IPPO and MAPPO"""

    rollout_length: int = Field(32, ge=1, le=100_000)
    """Steps of each world between updates."""
    ppo_epochs: int = Field(4, ge=1, le=1000)
    """Passes over a rollout in an update."""
    clip_range: float = Field(0.2, gt=0, le=1)
    """How far an action's probability may move from the rollout's, as a share, before the gain is cut off."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """0 takes advantages from the critic after one step, and 1 from the rewards that followed."""
    entropy_coef: float = Field(0.01, ge=0)
    """The weight of the entropy bonus."""
    value_coef: float = Field(0.5, gt=0)
    """The weight of the critic's loss."""
    normalize_observations: bool = False
    """Standardise each input by its running mean and deviation, which become part of the policy."""
    use_lstm: bool = False
    """Give the policy a memory of its episode."""


class ExplorationConfig(Settings):
    """Exploration"""

    warmup: int = Field(1000, ge=0)
    """Steps of random actions before learning begins."""
    epsilon: float = Field(1.0, ge=0, le=1)
    """The share of random discrete actions at the start."""
    eps_min: float = Field(0.01, ge=0, le=1)
    """Where epsilon stops falling."""
    eps_dec: float = Field(5e-5, ge=0)
    """Subtracted from epsilon at each update."""
    eps_decay_episodes: PositiveInt | None = None
    """Episodes over which epsilon falls linearly to --eps-min, in place of --eps-dec."""
    noise: float = Field(0.1, ge=0)
    """The standard deviation of the noise on continuous actions, as a share of their bound."""


class EncoderConfig(Settings):
    """The LSTM of RDDPG, --use-lstm and the recurrent predictor"""

    recurrent_embedding_size: _Width = 256
    """The width of the linear layer before the LSTM."""
    recurrent_hidden_size: int = Field(256, ge=1, le=2048)
    """The LSTM's width."""
    recurrent_num_layers: int = Field(5, ge=1, le=16)
    """The LSTM's depth."""
    meta_param_size: _Width = 1
    """The width of the linear layer after the LSTM."""


class GspConfig(Settings):
    """Global State Prediction"""

    gsp: bool = False
    """Predict what a robot cannot sense from the robots' messages, and add the prediction to each observation."""
    raw_messages: bool = False
    """Add the messages themselves to each observation. With --no-gsp there is then no predictor."""
    recurrent: bool = False
    """Predict with an LSTM in place of an MLP."""
    attention: bool = False
    """Predict with attention in place of an MLP."""
    neighbors: bool = False
    """Each robot hears only its neighbours on the ring: their messages and their last predictions."""
    broadcast: bool = False
    """Each robot hears every message and last prediction, its own first. With neither, all share one prediction."""
    neighbor_hops: int = Field(1, ge=1, le=32)
    """Neighbours heard on each side."""
    gsp_message: Literal["proximity", "drive", "goal", "force", "none"] = "proximity"
    """What a robot sends: its mean proximity reading, as published, its driving speed around the payload, the goal's
    direction if it knows that, or the force at its grip."""
    message_bits: Literal[8, 32] = 32
    """The size of each number that is sent. With 8, it is rounded to 255 levels from -1 to 1."""
    gsp_target: Literal["turn", "velocity", "goal", "bearing", "force"] = "turn"
    """What to predict: the payload's turn over the next tick or, when the next step begins, its velocity, the goal's
    direction around the payload, the goal's bearing from the robot's heading, or the team's net force."""
    gsp_observation: bool = False
    """The predictor also reads the robot's own observation."""
    gsp_end_to_end: bool = False
    """The learner's loss trains the predictor too. For DQN, DDQN, IPPO and MAPPO."""
    gsp_placebo: bool = False
    """A control: the learner gets uniform noise in the prediction's place."""
    gsp_horizon: int = Field(1, ge=1, le=1000)
    """Predict the mean of the target over this many steps."""
    gsp_training: Literal["regression", "ddpg"] = "regression"
    """Fit the predictor to its label, or reward it as a DDPG agent, as published."""
    gsp_sequence_length: int = Field(5, ge=1, le=1000)
    """Steps that the recurrent, attention and custom predictors look at."""
    gsp_hidden_sizes: tuple[_Width, ...] = Field((400, 300), min_length=1)
    """Widths of the hidden layers of the MLP and recurrent predictors."""
    attention_embedding_size: int = Field(256, gt=0, le=4096, multiple_of=ATTENTION_HEADS)
    """The attention predictor's width."""
    gsp_label_scale: float = Field(100.0, gt=0)
    """The label is the turn in radians times this."""
    gsp_min_max_action: float = Field(1.0, gt=0)
    """The bound of labels and predictions."""
    gsp_prediction_scale: float = Field(5.729578, ge=0)
    """The policy sees the prediction times this. GSP-RL's degrees(prediction / 10) is 5.729578."""
    gsp_lr: float | None = Field(None, gt=0)
    """The predictor's learning rate. Unset: --lr."""
    gsp_batch_size: _BatchSize = 16
    """Samples in an update of the predictor."""
    gsp_learning_frequency: PositiveInt = 4
    """Updates of the learner for each one of the predictor."""

    @property
    def sends_messages(self) -> bool:
        return self.gsp or self.raw_messages

    @property
    def shares_predictions(self) -> bool:
        """Whether each message is followed by its sender's previous prediction."""
        return self.gsp and (self.neighbors or self.broadcast)

    @property
    def prediction_factor(self) -> float:
        """From a prediction within -1 and 1 to the learner's input."""
        return self.gsp_min_max_action * self.gsp_prediction_scale

    @model_validator(mode="after")
    def _check_gsp(self) -> Self:
        if self.message_bits == 8 and self.shares_predictions and self.gsp_min_max_action > 1:
            raise ValueError("message_bits: a byte holds -1 to 1, so it would clip a gsp_min_max_action above 1.")
        if self.gsp_placebo and self.gsp_end_to_end:
            raise ValueError("gsp_placebo hides the prediction, which gsp_end_to_end trains through. Set one of them.")
        if self.recurrent and self.attention:
            raise ValueError("recurrent and attention are two kinds of predictor. Set one of them.")
        if self.neighbors and self.broadcast:
            raise ValueError("neighbors and broadcast are two message topologies. Set one of them.")
        return self


class RadioConfig(Settings):
    """Messages between robots, under GSP or global knowledge"""

    message_loss: float = Field(0.0, ge=0, le=1)
    """The chance that a message misses a listener, who then keeps the last one from that speaker."""
    message_delay: int = Field(0, ge=0, le=100)
    """Steps that a message takes to arrive."""


class ActorConfig(LearnerConfig, PpoConfig, ExplorationConfig, GspConfig, RadioConfig, EncoderConfig):
    """The actor"""

    observation_scaling: Literal["none", "transport"] = "none"
    """`transport` brings that task's distances, speeds and readings near 1, and gives bearings as sine and cosine."""
    global_knowledge: bool = False
    """Add every other robot's position and velocity to each observation: the baseline that GSP is compared with."""
    pooling: bool = False
    """Summarise the messages and states that a robot hears, so that one policy fits any number of robots. Without it,
    each robot has inputs of its own, as published."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the weights, exploration, replay and training episodes."""
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """auto, cpu, mps, cuda or cuda:N. auto takes a CUDA device if there is one."""

    @property
    def pools_messages(self) -> bool:
        """A robot always has as many neighbours, so their messages are not pooled."""
        return self.pooling and not self.neighbors

    @property
    def depends_on_team_size(self) -> bool:
        return not self.pooling and (self.global_knowledge or (self.sends_messages and not self.neighbors))


ConfigSource = ActorConfig | Mapping[str, Any] | str | os.PathLike[str]


def actor_config(source: ConfigSource) -> ActorConfig:
    """From a config that may hold more, or from a mapping or YAML file with keys in any letter case."""
    if isinstance(source, ActorConfig):
        return ActorConfig(**{name: getattr(source, name) for name in ActorConfig.model_fields})
    given = source if isinstance(source, Mapping) else _read_yaml(Path(source))
    values: dict[str, Any] = {}
    for key, value in given.items():
        if (name := str(key).lower().replace("-", "_")) in values:
            raise ValueError(f"{key} is given twice")
        values[name] = value
    return ActorConfig(**values)


def _read_yaml(path: Path) -> Mapping[str, Any]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        values = YAML(typ="safe", pure=True).load(path) or {}
    except YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, Mapping):
        raise ValueError(f"{path} should hold `key: value` lines")
    return values

"""The settings of a run on Ray."""

from ipaddress import ip_address
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from relax_core.settings import Settings

_Need = tuple[Annotated[int, Field(ge=1, le=4096)], Annotated[int, Field(ge=0, le=4096)]]


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class ClusterConfig(Settings):
    """Cluster"""

    resource: dict[str, _Need] | None = None
    """Run on Ray. For each role [replicas, GPUs each], as {"actor": [1, 8], "rollout": [1, 8]}; 0 GPUs means CPU."""
    rollout_replicas: int | None = Field(None, ge=1, le=256)
    """Processes that draw prompts, call the engines and run agents and rewards. Unset: one for every 16 engines."""
    node_resources: dict[str, str] = Field(default_factory=dict)
    """For a role, a custom Ray resource that its nodes must have."""
    ray_address: str | None = None
    """The Ray cluster to join, as HOST:PORT or auto. Unset: a private one on this machine."""
    ray_open_ports: bool = False
    """Let what has no authentication listen beyond loopback: some of the bus's stores, and a Ray with no token."""
    colocate: bool = False
    """Trainer and engines share their GPUs and take turns. It is what --resource alone does."""
    fully_async: bool = False
    """Every role has its own processes, and sampling runs up to --max-staleness steps ahead of training."""
    hybrid: bool = False
    """As --fully-async, but the trainer's processes also run the roles that work on finished samples."""
    offload_train: bool = False
    """Under --colocate, move the trainer to host memory while the engines work."""
    service_host: str = "127.0.0.1"
    """The address at which other nodes reach this process. Any but loopback needs a secret in RELAX_TOKEN."""
    service_port: int = Field(0, ge=0, le=65535)
    """The port for scaling the engines over HTTP. 0: any free one, which `train-llm status` shows."""
    bus_storage: Literal["SimpleStorage", "RayStore", "MooncakeStore", "Yuanrong"] = "SimpleStorage"
    """Where TransferQueue keeps samples."""
    bus_sampler: Literal["group", "rank-aware", "sequential"] = "rank-aware"
    """How groups are dealt to the trainer's ranks. rank-aware: equal tokens for each, splitting a group if need be.
    group: whole groups, to the rank with the fewest tokens. sequential: whole groups in order, to each in turn."""
    bus_options: dict[str, JsonValue] = Field(default_factory=dict)
    """The settings of that storage, as in TransferQueue's config."""
    update_weight_buffer_size: int = Field(32 * 2**20, ge=2**10)
    """The most bytes of weights in one broadcast."""
    delta_sync: bool = False
    """Send only the weights that changed. It is lossless, and pays in bfloat16 over a slow network."""
    service_start_timeout: float = Field(600, gt=0)
    """Seconds for the cluster or a service to start, loading its model included."""
    heartbeat_timeout: float = Field(120, gt=0)
    """Seconds without a heartbeat after which a process counts as frozen and is replaced."""
    sync_timeout: float = Field(300, gt=0)
    """Seconds that a weight sync waits for a peer."""
    bus_timeout: float = Field(3600, gt=0)
    """Seconds without a new group for the next step, after which the run ends."""
    hang_timeout: float | None = Field(None, gt=0)
    """Seconds without any progress, after which the run ends with its stacks. Unset: twice --bus-timeout, or
    twice any other time-out that is longer."""
    max_restarts: int = Field(5, ge=0)
    """Restarts that one invocation may make. Services that are lost together, as on one node, count as one."""
    on_unhealthy: str | None = None
    """Your own [async] fn(name, cause), called when a service is lost: a dotted name or file.py:function."""

    @property
    def takes_turns(self) -> bool:
        return not (self.fully_async or self.hybrid)

    @property
    def hang_seconds(self) -> float:
        others = (self.service_start_timeout, self.heartbeat_timeout, self.sync_timeout, self.bus_timeout)
        return self.hang_timeout or 2 * max(others)

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        if len(modes := [mode for mode in ("colocate", "fully_async", "hybrid") if getattr(self, mode)]) > 1:
            raise ValueError(f"{modes[0]} and {modes[1]} are two schedules. Set one of them.")
        if self.resource is None:
            for key in ("fully_async", "hybrid", "ray_address", "node_resources", "rollout_replicas", "offload_train"):
                if getattr(self, key):
                    raise ValueError(f"""{key} needs --resource, such as '{{"actor": [1, 0], "rollout": [1, 0]}}'.""")
        if self.offload_train and not self.takes_turns:
            raise ValueError("offload_train is for --colocate. Here the trainer has its own GPUs.")
        return self

"""From `--resource` to processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from relax_core.cluster_config import ClusterConfig
from relax_core.errors import InputError
from relax_core.seams.runtime import Placement

# Two ranks never fit on one GPU, and each leaves room for just one engine.
_COLOCATED_SHARE = {"actor": 0.6, "rollout": 0.4}


@dataclass(frozen=True)
class Processes:
    count: int
    placement: Placement


@dataclass(frozen=True)
class Layout:
    """Each process has one GPU or none. `rollout` stands for the engines, and `actor` for the trainer's ranks."""

    roles: Mapping[str, Processes]
    takes_turns: bool

    @classmethod
    def of(cls, config: ClusterConfig, needed: Sequence[str]) -> "Layout":
        assert config.resource is not None
        roles = {}
        for role in needed if config.fully_async else ("rollout", "actor"):
            if role not in config.resource and role != "advantages" and config.resource["actor"][1]:
                raise InputError(f"resource: this job also needs {role}. Give it [1, 1], or use --hybrid.")
            replicas, gpus = config.resource.get(role, (1, 0))
            share = (_COLOCATED_SHARE[role] if config.takes_turns else 1) if gpus else 0
            roles[role] = Processes(replicas * max(gpus, 1), Placement(share, config.node_resources.get(role)))
        return cls(roles, config.takes_turns)

    def gpus(self, engines: int | None = None) -> int:
        """With another number of engines than the run starts with, if one is given."""
        counts = {role: processes.count for role, processes in self.roles.items()}
        counts["rollout"] = engines or counts["rollout"]
        used = [count for role, count in counts.items() if self.roles[role].placement.gpus]
        return max(used, default=0) if self.takes_turns else sum(used)

    def require(self, resources: Mapping[str, float], engines: int | None = None) -> None:
        """`resources` are the cluster's totals."""
        if (wanted := self.gpus(engines)) > (present := resources.get("GPU", 0)):
            raise InputError(
                f"resource: the job asks for {wanted} GPUs, and the cluster has {present:g}. Lower --resource, "
                "add nodes, or check with `ray status` that every node has joined."
            )
        for role, processes in self.roles.items():
            if (name := processes.placement.node_resource) and not resources.get(name):
                raise InputError(f"node_resources: {role} asks for '{name}', and no node of the cluster has it.")

    def threads(self, role: str, cores: int, nodes: int) -> int:
        """A process's share of a node's cores, among those that compute at the same time."""
        rivals = [role] if self.takes_turns else [name for name in self.roles if name != "advantages"]
        return max(1, min(cores, cores * nodes // sum(self.roles[name].count for name in rivals)))

    def describe(self) -> str:
        nouns = {"rollout": "engine(s)", "actor": "trainer rank(s)"}
        return ", ".join(
            f"{processes.count} {nouns.get(role, role)} on {'GPU' if processes.placement.gpus else 'CPU'}"
            for role, processes in self.roles.items()
        )

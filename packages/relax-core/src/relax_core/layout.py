"""From `--resource` to processes, and from processes to nodes and GPUs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from relax_core.cluster_config import ClusterConfig
from relax_core.errors import InputError, nearest_divisor
from relax_core.roles.role import Role, StageRole
from relax_core.seams.runtime import Placement

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Processes:
    count: int
    placement: Placement
    has_model: bool = True

    @property
    def gpus(self) -> int:
        return self.count * self.placement.gpus


@dataclass(frozen=True)
class Layout:
    """`rollout` stands for the engines, which may have several GPUs each, and `actor` for the trainer's ranks."""

    roles: Mapping[str, Processes]
    takes_turns: bool

    @classmethod
    def of(cls, config: ClusterConfig, needed: Sequence[Role[Any]], gpus_per_engine: int = 1) -> "Layout":
        assert config.resource is not None
        roles = {}
        for declared in needed:
            role, is_stage = declared.name, isinstance(declared, StageRole)
            if isinstance(declared, StageRole) and (declared.needs_trainer or not config.fully_async):
                continue
            if role == "rollout" and role not in config.resource:  # An offline run may have no engines.
                roles[role] = Processes(0, Placement())
                continue
            has_model = not isinstance(declared, StageRole) or declared.has_model
            if role not in config.resource and has_model and config.resource["actor"][1]:
                otherwise = "use --hybrid" if is_stage else "[1, 0] for the CPU"
                raise InputError(f"resource: this job also needs {role}. Give it [1, 1], or {otherwise}.")
            replicas, gpus = config.resource.get(role, (1, 0))
            total, each = replicas * gpus, gpus_per_engine if role == "rollout" else 1
            if total % each:
                raise InputError(
                    f"resource: engines of {each} GPUs do not divide rollout's {total}. Give rollout "
                    f"{max(1, round(total / each)) * each} GPUs, or each engine {nearest_divisor(total, each)}."
                )
            placement = Placement(each if gpus else 0, config.node_resources.get(role))
            roles[role] = Processes(total // each or replicas, placement, has_model)
        layout = cls(roles, config.takes_turns)
        layout.gpus()
        return layout

    @property
    def shares_gpus(self) -> bool:
        """Whether the engines run on the trainer's GPUs."""
        return self.takes_turns and all(self.roles[role].gpus for role in ("actor", "rollout"))

    def gpus(self, engines: int | None = None) -> int:
        """With another number of engines than the run starts with, if one is given."""
        used = {role: processes.gpus for role, processes in self.roles.items()}
        if engines:
            used["rollout"] = engines * self.roles["rollout"].placement.gpus
        if not self.shares_gpus:
            return sum(used.values())
        if used["rollout"] > used["actor"]:
            raise InputError(
                f"resource: colocated engines run on the trainer's {used['actor']} GPUs, and ask for "
                f"{used['rollout']}. Give the actor as many, or use --hybrid."
            )
        return sum(used.values()) - used["rollout"]

    def require(self, resources: Resources, engines: int | None = None) -> None:
        """`resources` are the cluster's totals."""
        if (wanted := self.gpus(engines)) > (present := resources.get("GPU", 0)):
            raise InputError(
                f"resource: the job asks for {wanted} GPUs, and the cluster has {present:g}. Lower --resource, "
                "add nodes, or check with `ray status` that every node has joined."
            )
        for role, processes in self.roles.items():
            if (name := processes.placement.node_resource) and not resources.get(name):
                raise InputError(f"node_resources: {role} asks for '{name}', and no node of the cluster has it.")

    def packed(self, nodes: Mapping[str, Resources]) -> dict[str, list[Placement]]:
        """Each process's placement, given what is free on each node. Engines that share GPUs are left out.

        Ray would spread the ranks over the nodes, but neighbouring ranks exchange the most data. A process that
        fits nowhere yet is left to Ray.
        """
        free = {node: resources.get("GPU", 0) for node, resources in nodes.items()}
        order = sorted(free, key=lambda node: -free[node])

        def place(wanted: Placement) -> Placement:
            for node in order if wanted.gpus else ():
                if free[node] >= wanted.gpus and (not wanted.node_resource or wanted.node_resource in nodes[node]):
                    free[node] -= wanted.gpus
                    return replace(wanted, node=node)
            return wanted

        roles = [role for role in self.roles if role != "rollout" or not self.shares_gpus]
        # Those with the least choice go first.
        roles.sort(key=lambda role: (not self.roles[role].placement.node_resource, role != "actor"))
        return {role: [place(self.roles[role].placement) for _ in range(self.roles[role].count)] for role in roles}

    def borrowing(self, trainer_gpus: Sequence[tuple[str, str]]) -> list[Placement]:
        """Every place for an engine on the trainer's GPUs, which are given as (node, device id)."""
        engines, by_node = self.roles["rollout"], defaultdict(list)
        for node, gpu in trainer_gpus:
            by_node[node].append(gpu)
        size = engines.placement.gpus
        places = [
            Placement(node=node, borrowed_gpus=tuple(gpus[start : start + size]))
            for node, gpus in by_node.items()
            for start in range(0, len(gpus) - size + 1, size)
        ]
        if len(places) < engines.count:
            held = " + ".join(str(len(gpus)) for gpus in by_node.values())
            raise InputError(
                f"resource: an engine's {size} GPUs must be on one node, so the trainer's {held} GPUs hold only "
                f"{len(places)} of the {engines.count} engines. Lower --rollout-num-gpus-per-engine."
            )
        return places

    def host_memory(self, nodes: Mapping[str, Resources], needs: Mapping[str, int]) -> dict[str, int]:
        """The bytes on each node, given those of one process of each role. What Ray places freely is left out."""
        placed = self.packed(nodes)
        if self.shares_gpus and all(rank.node for rank in placed["actor"]):
            held = [(str(rank.node), str(index)) for index, rank in enumerate(placed["actor"])]
            placed["rollout"] = self.borrowing(held)[: self.roles["rollout"].count]
        totals: dict[str, int] = defaultdict(int)
        for role, placements in placed.items():
            for placement in placements:
                if node := next(iter(nodes)) if len(nodes) == 1 else placement.node:
                    totals[node] += needs.get(role, 0)
        return dict(totals)

    def threads(self, role: str, cores: int, nodes: int) -> int:
        """A process's share of a node's cores, among those that compute at the same time."""
        concurrent = [role] if self.takes_turns else [name for name in self.roles if self.roles[name].has_model]
        return max(1, min(cores, cores * nodes // max(1, sum(self.roles[name].count for name in concurrent))))

    def describe(self) -> str:
        nouns = {"rollout": "engine(s)", "actor": "trainer rank(s)"}
        return ", ".join(
            f"{processes.count} {nouns.get(role, role)} on {'GPU' if processes.gpus else 'CPU'}"
            for role, processes in self.roles.items()
            if processes.count
        )

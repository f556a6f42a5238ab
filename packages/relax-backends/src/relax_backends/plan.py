"""A job's models on their backends, checked against the task and the memory before any weights load."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby

import torch

from relax_backends.backend import Unused
from relax_backends.backend_config import BackendConfig
from relax_backends.hardware import GIB, total_memory
from relax_backends.host_memory import engine_host_bytes, frozen_host_bytes, trainer_host_bytes
from relax_backends.loader import Loader, WorkerLoader
from relax_backends.memory import Workload, cache_tokens, check_memory, engine_workspace, trainer_estimate
from relax_backends.memory_plan import fit_cache
from relax_backends.model.spec import ModelSpec
from relax_backends.models import Models
from relax_backends.remote_teacher import check_teacher
from relax_core import InputError, Layout, Placement, Task, Worker
from relax_dcs import Coordinator, DcsError

_NOUNS = {"actor": "trainer rank", "rollout": "engine"}


class BackendPlan:
    """Implements `relax_core.Backends`. A dry run may be made where the backends' libraries are not installed."""

    def __init__(self, models: Models, task: Task, *, dry_run: bool = False) -> None:
        if not isinstance(config := task.config, BackendConfig):
            raise InputError("The job's config must inherit from relax_backends.BackendConfig.")
        self._config, self._models, policy = config, models, models.policy
        trained, evaluated = task.longest_samples()
        models.require_media(task.trained_media)
        self._generates = not config.is_offline or bool(task.eval_sets)
        if self._generates and (refusal := config.engine.media_refusal(policy)):
            if task.trained_media and not config.is_offline:
                raise InputError(f"prompt_data: {refusal}.")
            if any(prompt.media for prompts in task.eval_sets.values() for prompt in prompts):
                raise InputError(f"eval_prompt_data: {refusal}.")
        models.require_context(trained)
        if (k := config.opd_log_prob_top_k) and k > (
            tokens := min(len(policy.tokenizer), policy.text_config.vocab_size)
        ):
            raise InputError(f"opd_log_prob_top_k is above the {tokens} tokens of {policy.name}.")
        if "teacher" in config.role_names and config.opd_teacher_url:
            if task.trained_media:
                raise InputError("opd_teacher_url scores text only. For media, use --opd-teacher-load.")
            check_teacher(config.opd_teacher_url, policy, longest=trained)
        # The other models count towards the trainer's memory only where they are in its process.
        beside = dict(models.others)
        if config.fully_async and config.layout:
            beside = {role: spec for role, spec in beside.items() if role == "reference" and config.moves_reference}
        if config.layout:
            beside.pop("genrm", None)
        frozen = [beside[role] for role in ("reference", "teacher") if role in beside]
        copies_weights = config.moves_reference and not config.lora_rank
        if copies_weights:  # A copy of the policy takes the place of --ref-load.
            beside["reference"] = max(beside["reference"], policy, key=lambda spec: spec.parameter_count)
        if layout := config.layout:  # The driver has read them for its own CPU.
            for role in beside.keys() & {"reference", "teacher"}:
                beside[role] = _as_loaded(config, beside[role], layout.roles["actor"].placement)
        # A judge's engine never sleeps. On a CPU its cache takes memory only as it is used.
        judge = beside.get("genrm") if policy.device.type != "cpu" else None
        sides = 2 if config.loss_type == "dpo" else 1
        self._work = Workload(
            longest_trained=trained,
            longest_generated=evaluated if config.is_offline else max(trained, evaluated),
            samples_per_step=config.samples_per_step * sides,
            longest_prompt=trained if config.is_offline else max(0, trained - config.rollout_max_response_len),
            inseparable=sides,
            length_setting="--rollout-max-context-len" if config.is_offline else "--rollout-max-response-len",
            reserved=(_engine_bytes(judge, config) if judge else 0) + _routed_experts_bytes(policy, config, trained),
            reference=beside.pop("reference", None),
            critic=beside.pop("critic", None),
            beside=tuple(beside.values()),
            ranks=config.trainer_ranks,
            shards_frozen=config.shards_frozen_models,
            copies_weights=copies_weights,
        )
        # On Ray, each process checks its own device when it starts.
        elsewhere = config.layout or (config.engine.runs_servers and not config.trains)
        self._memory = None
        if not elsewhere:
            available = total_memory(policy.device)
            self._config = self._fitted = config.trainer.fit_memory(config, policy, self._work, available)
            if config.engine.has_fast_path:
                resident = trainer_estimate(policy, config, self._work).resident
                self._fitted = fit_cache(policy, self._config, self._work, resident, available)
            self._memory = check_memory(policy, self._fitted, self._fitted, self._work)
        if self._generates:
            config.engine.check(config, [policy], dry_run=dry_run)
        if config.trains:
            config.trainer.check(config, [policy, *frozen], dry_run=dry_run)

    @property
    def identity(self) -> dict[str, str]:
        return self._models.identity

    @property
    def engines_start_stale(self) -> bool:
        """A running server may hold any weights, and a new one loads only the base model of a given adapter."""
        return bool(self._config.engine_urls or (self._models.policy.adapter and self._config.engine.runs_servers))

    @cached_property
    def host_memory(self) -> dict[str, int]:
        """On Ray, the bytes of one process of each role that has a model."""
        config, needs = self._config, {}
        assert config.layout is not None
        for role, processes in config.layout.roles.items():
            spec = _as_loaded(config, self._models.spec(role), processes.placement)
            if role == "actor":
                needs[role] = trainer_host_bytes(config, spec, self._work)
            elif role == "rollout" and not config.engine_urls:
                needs[role] = engine_host_bytes(config, spec, shares_gpus=config.layout.shares_gpus)
            elif role in self._models.others or role == "actor_fwd":
                needs[role] = frozen_host_bytes(spec)
        return needs

    def in_process(self, steps: int) -> Loader:
        return Loader(self._config, self._work, steps, self._models)

    @contextmanager
    def on_cluster(
        self, config: BackendConfig, steps: int, host: str, token: str | None
    ) -> Iterator[Callable[[Worker], WorkerLoader]]:
        try:
            coordinator = Coordinator(host, token=token, heartbeat_timeout=config.heartbeat_timeout)
        except DcsError as error:
            raise InputError(f"service_host: {error}") from None
        except ValueError as error:
            raise InputError(f"RELAX_TOKEN: {error}") from None
        with coordinator:
            yield partial(WorkerLoader, config, self._work, steps, coordinator.address)

    def describe(self) -> dict[str, str]:
        config, model, others = self._config, self._models.policy, self._models.others
        named = {
            "LoRA": config.lora_rank and f"rank {config.lora_rank}",
            "Critic": "critic" in others and others["critic"].name,
            "Teacher": "teacher" in config.role_names and (config.opd_teacher_url or config.opd_teacher_load),
            "Judge": "genrm" in others and others["genrm"].name,
        }
        return {
            "Model": f"{model.description}, {model.parameter_count / 1e6:,.1f}M parameters",
            **{title: str(name) for title, name in named.items() if name},
            "Compute": self._place() + self._path(),
            **(_describe_cluster(config, config.layout, model, self._work, self.host_memory) if config.layout else {}),
            **(
                {"Memory": f"about {self._memory.peak / GIB:.1f} GiB at most{self._choices()}"} if self._memory else {}
            ),
        }

    def _choices(self) -> str:
        config, model = self._fitted, self._models.policy
        chosen = ["gradient checkpointing"] if config.trains and config.gradient_checkpointing else []
        if model.device.type != "cpu":
            batches = [f"micro-batches of {config.token_budget(model.device.type):,} tokens"] if config.trains else []
            cache = [f"a cache of {cache_tokens(model, config):,} tokens"] if self._generates else []
            chosen = [*batches, *chosen, *cache]
        return f", with {', '.join(chosen)}" if chosen else ""

    def _path(self) -> str:
        if not (self._config.trainer.has_fast_path or self._config.engine.has_fast_path):
            return ""
        if reason := self._models.policy.plain_path_reason:
            return f", plain path (padded batches), as {reason}"
        # On Ray this process may not have the device that the workers choose their kernels for.
        is_untuned = self._config.kernels == "reference" or (
            self._models.policy.kernels == "reference" and not self._config.layout
        )
        return ", fast path (shared prefixes)" + ", reference kernels" * is_untuned

    def _place(self) -> str:
        config, model = self._config, self._models.policy
        if not config.layout:
            return f"{str(model.dtype).removeprefix('torch.')} on {model.device.type}"
        schedule = "colocated" if config.takes_turns else "hybrid" if config.hybrid else "fully async"
        staleness = "" if config.is_offline else f" at staleness {config.max_staleness}"
        return f"{schedule} on Ray{staleness}, {config.layout.describe()}"


def _engine_bytes(model: ModelSpec, config: BackendConfig) -> int:
    return cache_tokens(model, config) * model.cache_bytes_per_token + engine_workspace(model, config)


def _routed_experts_bytes(model: ModelSpec, config: BackendConfig, length: int) -> int:
    """They are in host memory: for the engine's cache, for a step's samples, and twice more while those are packed."""
    if not (config.routing_replay_setting and model.routing) or config.layout or model.device.type != "cpu":
        return 0
    return (config.max_running_requests + 3 * config.samples_per_step) * length * model.routing.bytes_per_token


def unused_settings(config: BackendConfig, model: ModelSpec) -> dict[str, str]:
    """The backends' settings that have no effect in this run, whatever their values, each with the reason."""
    runs_ours = config.engine.has_fast_path or (config.trains and config.trainer.has_fast_path)
    others = any(role.model_setting for role in config.roles)
    plain = f"{model.name} takes the plain path, as {model.plain_path_reason}"
    rules: list[Unused] = [
        (not model.media_family, ["feature_cache_gib"], f"{model.name} is trained on text only"),
        (model.plain_path_reason and model.device.type != "cpu" and not others, ["kernels"], plain),
        (not (runs_ours or others), ["kernels"], "it is for --train-backend torch and --rollout-backend embedded"),
        *config.engine.unused_settings(config),
        *config.trainer.unused_settings(config),
        (not config.trainer.python(config), ["megatron_python"], "it needs --train-backend megatron"),
    ]
    return {name: reason for applies, names, reason in rules if applies for name in names}


def _describe_cluster(
    config: BackendConfig, layout: Layout, model: ModelSpec, work: Workload, host: dict[str, int]
) -> dict[str, str]:
    """Where the processes of a run on Ray go and what each needs. This needs no cluster and no GPU."""
    trainer, engines = layout.roles["actor"], layout.roles["rollout"]
    memory = config.trainer.estimate_memory(config, _as_loaded(config, model, trainer.placement), work)
    served = _as_loaded(config, model, engines.placement)
    shards = config.engine.model_shards(config)
    weights = served.parameter_count * served.dtype.itemsize / shards
    sample = work.longest_generated * served.cache_bytes_per_token / min(shards, served.cache_shape[1])
    lines = {
        **_placement(config, layout, host),
        "Trainer": f"{config.trainer.describe(config, trainer.count)}; about {memory.peak / GIB:.1f} GiB "
        f"{_unit(trainer.placement)} ({memory.resident / GIB:.1f} weights and optimizer, "
        f"{memory.gradients / GIB:.1f} gradients, {memory.activations / GIB:.1f} activations)",
        "Engines": f"{config.engine.describe(config, shards)}; "
        f"about {weights / GIB:.1f} GiB of weights {_unit(engines.placement)}, and {sample / 2**20:,.0f} MiB of cache "
        f"for each sample of {work.longest_generated:,} tokens",
    }
    return {title: text for title, text in lines.items() if engines.count or title != "Engines"}


def _unit(placement: Placement) -> str:
    return "a GPU" if placement.gpus else "a process"


def _as_loaded(config: BackendConfig, model: ModelSpec, placement: Placement) -> ModelSpec:
    if not placement.gpus:
        return model
    dtype = torch.float32 if config.dtype == "float32" else torch.bfloat16
    kernels = "reference" if config.kernels == "reference" else "cuda"
    return replace(model, device=torch.device("cuda"), dtype=dtype, kernels=kernels)


def _placement(config: BackendConfig, layout: Layout, host: dict[str, int]) -> dict[str, str]:
    """On empty nodes as large as the largest replica in `resource`, each with every custom resource."""
    assert config.resource is not None
    size = max(layout.roles["rollout"].placement.gpus, *(gpus for _, gpus in config.resource.values()))
    node = {"GPU": size} | dict.fromkeys(config.node_resources.values(), 1)
    empty = {str(index): node for index in range(layout.gpus())}
    placed, memory = layout.packed(empty), layout.host_memory(empty, host)
    if layout.shares_gpus:
        held = [(str(rank.node), str(index)) for index, rank in enumerate(placed["actor"])]
        placed["rollout"] = layout.borrowing(held)[: layout.roles["rollout"].count]
    taken: Counter[str] = Counter()
    nodes: dict[str, list[str]] = {}
    for role, placements in placed.items():
        if role == "rollout" and layout.shares_gpus:
            taken.clear()
        each, first = layout.roles[role].placement.gpus, 0
        for name, neighbours in groupby(placement.node for placement in placements):
            if name is not None:
                count = len(list(neighbours))
                who = _numbered(_NOUNS[role], first, count) if role in _NOUNS else role
                nodes.setdefault(name, []).append(f"{who} on {_numbered('GPU', taken[name], count * each)}")
                first += count
                taken[name] += count * each
    joiner = ", taking turns with " if layout.shares_gpus else ", "
    return {
        f"Node {name}": f"{joiner.join(parts)}; about {memory[name] / GIB:,.0f} GiB of host memory"
        for name, parts in nodes.items()
    }


def _numbered(noun: str, first: int, count: int) -> str:
    return f"{noun} {first}" if count == 1 else f"{noun}s {first}-{first + count - 1}"

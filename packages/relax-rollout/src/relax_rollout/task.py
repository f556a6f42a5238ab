"""A job's task: its prompts, and how responses to them are produced, scored and filtered."""

from collections.abc import Callable
from datetime import date
from functools import partial
from typing import Any, Self

from relax_core import InputError, ModelSpecs, Prompt, Runtime
from relax_rollout.agents.building import build_agent, load_taskset
from relax_rollout.agents.config import AgentConfig
from relax_rollout.agents.toolbox import Toolbox
from relax_rollout.chat.turns import call_end_tokens
from relax_rollout.data.config import DataConfig
from relax_rollout.data.continuation import ContinuedStream, StreamPosition
from relax_rollout.data.loading import load_data
from relax_rollout.data.locations import GYM
from relax_rollout.data.rendering import ChatRenderer
from relax_rollout.data.table import PromptTable
from relax_rollout.filters import FilterConfig, build_filter
from relax_rollout.genrm import GENRM, check_judge
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.scorer import Rewards
from relax_rollout.task_config import TaskConfig

THINKING_RESPONSE_LEN = 8192
_THINKING = ("<think>", "</think>", "[THINK]", "<|channel|>analysis")


class Task:
    """Implements `relax_core.Task`. It reads and checks all the data, and loads no weights.

    `reward` is `[async] fn(sample)` or `fn(args, sample)`. A `resumed` run keeps the defaults that it has.
    """

    def __init__(
        self,
        config: TaskConfig,
        models: ModelSpecs,
        reward: Callable[..., Any] | None = None,
        *,
        resumed: bool = False,
        origin: StreamPosition | None = None,
    ) -> None:
        model = models.spec("actor")
        config = with_template_defaults(config, model.tokenizer.chat_template, resumed=resumed)
        config = config if resumed else config.with_model_defaults(model)
        for kind, key in config.multimodal_keys.items():
            if key and (refusal := model.media_refusal(kind)):
                raise InputError(f"multimodal_keys: {refusal}.")
        if config.genrm_model_path:
            judge = models.spec(GENRM.name).tokenizer
            check_judge(judge, config.judge_roles, ChatRenderer(judge, date=config.chat_template_date))
        self._reward = reward
        self._context = min(config.rollout_max_context_len or model.context_length, model.context_length)
        paths = [*(source.path for source in config.sources()), *config.eval_prompt_data.values()]
        self.rewards = Rewards(
            RewardConfig.part_of(config),
            args=config,
            function=reward,
            required=not (config.is_offline or (config.trains and config.opd_only_reward)),
            agent_may_reward=config.agent_may_reward,
            gym_only=all(path.startswith(GYM) for path in paths),
        )
        self.group_filter = build_filter(FilterConfig.part_of(config), args=config)
        toolbox = Toolbox(AgentConfig.part_of(config)) if config.uses_agent else None
        taskset = load_taskset(AgentConfig.part_of(config))
        self.data = data = load_data(
            DataConfig.part_of(config if config.trains else config.with_derived(prompt_data=None)),
            model.tokenizer,
            seed=config.seed,
            max_prompt_tokens=self._context - 1,
            processor=model.processor,
            eos_token_ids=model.stop_token_ids,
            own_template=bool(getattr(config, "chat_template", None)),
            takes_turns=config.agent_takes_turns,
            chosen=config.chosen_for_this_run,
            tools=toolbox.schemas if toolbox else (),
            loss_type=config.loss_type,
            has_reward=config.agent_may_reward or self.rewards.covers(Prompt(tokens=())),
            given_rows=taskset.rows if taskset else None,
        )
        self.prompts, self.eval_sets, self.trained_media = data.train, data.evals, data.trained_media
        self.continue_from(origin)
        self.held_out = {name: table for name, table in data.evals.items() if table.longest_with_response}
        if config.is_offline:
            self.eval_sets = self._sets_to_answer(config)
        self.agent = None
        if toolbox is not None:
            self.agent = build_agent(
                AgentConfig.part_of(config),
                toolbox=toolbox,
                data=data,
                tokenizer=model.tokenizer,
                stop_token_ids=model.stop_token_ids | set(config.rollout_stop_token_ids),
                context_length=model.context_length,
                args=config,
                lockstep=not config.layout and model.device.type == "cpu" and not config.max_staleness,
                taskset=taskset,
                has_reward=self.rewards.covers,
            )
        self.config = self._with_end_of_turn(config, model)
        answered = (prompt for table in self.eval_sets.values() for prompt in table.without_media())
        self.rewards.check(answered if config.is_offline else data.prompts(), complete=config.trains)
        sampled = data.train.tables if data.train and not config.is_offline else ()
        self.rewards.check_ranking(
            (prompt for table in sampled for prompt in table.without_media()),
            config.n_samples_per_prompt,
            (prompt for table in self.eval_sets.values() for prompt in table.without_media()),
        )

    @property
    def generates(self) -> bool:
        return not self.config.is_offline or bool(self.eval_sets)

    @property
    def identity(self) -> dict[str, str | None]:
        return {"data": self.prompts.fingerprint if self.prompts else None}

    def continue_from(self, origin: StreamPosition | None) -> None:
        """Draw the prompts as a run should that was at `origin` when it was given this data."""
        self.origin = origin
        if origin and self.data.train:
            self.prompts = ContinuedStream(self.data.train, origin)

    def longest_samples(self) -> tuple[int, int]:
        config = self.config

        def longest(prompt: int, response: int) -> int:
            # Nothing but the context bounds what an agent observes.
            return self._context if config.uses_agent else min(prompt + response, self._context)

        trained = longest(self.prompts.longest, config.rollout_max_response_len) if self.prompts else 0
        if config.is_offline and self.prompts:
            trained = max(table.longest_with_response for table in (*self.prompts.tables, *self.held_out.values()))
        response = config.eval_max_response_len or config.rollout_max_response_len
        return trained, max((longest(table.longest, response) for table in self.eval_sets.values()), default=0)

    def connect(self, runtime: Runtime) -> None:
        if self.config.genrm_model_path:
            self.rewards.use_judge(GENRM.connect(runtime).judge)

    def factory(self, config: TaskConfig) -> Callable[[ModelSpecs], Self]:
        return partial(type(self), config, reward=self._reward, resumed=True, origin=self.origin)

    def _sets_to_answer(self, config: TaskConfig) -> dict[str, PromptTable]:
        """An offline run generates only for the evaluation sets that a reward or an agent scores."""
        scored = {
            name: table
            for name, table in self.data.evals.items()
            if config.agent_may_reward or all(map(self.rewards.covers, table.without_media()))
        }
        if lacking := [name for name in self.data.evals if name not in scored and name not in self.held_out]:
            raise InputError(
                f"eval_prompt_data: '{lacking[0]}' has no responses like those of prompt_data to measure a loss on, "
                "and no reward to score the model's own. Add the responses, or set --rm-type."
            )
        if config.layout and bool(scored) != bool(config.layout.roles["rollout"].count):
            raise InputError(
                "resource: rollout is missing, and evaluating with a reward needs engines. Give it [replicas, GPUs]."
                if scored
                else "resource: leave out rollout. No evaluation set has a reward, so the run generates nothing."
            )
        return scored

    def _with_end_of_turn(self, config: TaskConfig, model: Any) -> TaskConfig:
        """The template's end of turn, and of an agent's calls, stops a reply, besides the user's own stops."""
        end, size = self.data.end_of_turn, model.text_config.vocab_size
        if unknown := [token for token in config.rollout_stop_token_ids if not 0 <= token < size]:
            raise InputError(f"rollout_stop_token_ids: {model.name} has ids 0 to {size - 1}, and no {unknown[0]}.")
        call_ends = call_end_tokens(self.data.render.template) if config.agent_takes_turns else set()
        ids = sorted((end.token_ids | call_ends) - model.stop_token_ids - set(config.rollout_stop_token_ids))
        texts = [end.text] if end.text and end.text not in config.rollout_stop else []
        return config.with_derived(
            rollout_stop_token_ids=(*config.rollout_stop_token_ids, *ids), rollout_stop=(*config.rollout_stop, *texts)
        )


def with_template_defaults(config: TaskConfig, chat_template: object, *, resumed: bool = False) -> TaskConfig:
    template = str(chat_template)
    if config.chat_template_date is None and "strftime_now" in template:
        config = config.with_derived(chat_template_date=date.today())
    enabled = config.apply_chat_template_kwargs.get("enable_thinking")
    turned_off = False in (config.apply_chat_template, enabled)
    # Gemma 4 thinks only if it is asked to.
    thinks = any(marker in template for marker in _THINKING) or (enabled and "<|channel>thought" in template)
    is_settled = resumed or "rollout_max_response_len" in config.model_fields_set
    if thinks and not (turned_off or is_settled):
        # Within the usual limit such a model would reach no answer, and so earn no reward.
        config = config.with_derived(rollout_max_response_len=THINKING_RESPONSE_LEN)
    return config

"""The real Rollout and agents around an engine that says what a test tells it to."""

import asyncio
import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace

from relax_core import Generation, JobConfig, RolloutConfig, Status
from relax_core.embedded.bus import MemoryBus
from relax_core.roles.rollout import Rollout
from relax_core.seams.bus import read_step
from relax_rollout import AgentConfig, DataConfig, RewardConfig, Rewards, load_data
from relax_rollout.agents.building import build_agent, load_taskset
from relax_rollout.agents.toolbox import Toolbox

BOS, END, OTHER_END = "<|bos|>", "<|end|>", "<|eom|>"

_CHATML = r"""
{%- if tools %}{{ '<|start|>system\n' + tools | tojson + '<|end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}{{ '<|start|>user\n<tool_response>\n' + m.content + '\n</tool_response>' }}
  {%- else %}{{ '<|start|>' + m.role + '\n' + CONTENT }}{% endif %}
  {%- for call in m.tool_calls or [] %}{{ '\n<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}{% endfor %}
  {{- '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"""
_LAST_QUESTION = """
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}"""
TEMPLATES = {
    "chatml": _CHATML.replace("CONTENT", "m.content"),
    # As DeepSeek-R1's does.
    "strips_thinking": _CHATML.replace("CONTENT", "m.content.split('</think>')[-1]"),
    # As Qwen3's does: only before the user's last message.
    "strips_old_thinking": _LAST_QUESTION
    + _CHATML.replace("CONTENT", "(m.content if loop.index > last.question else m.content.split('</think>')[-1])"),
    "llama3": r"""{{ bos_token }}
{%- if tools %}{{ '<|start|>system<|stop|>\n\n' + tools | tojson + '<|end|>' }}{% endif %}
{%- for m in messages %}
  {{- '<|start|>' + ('ipython' if m.role == 'tool' else m.role) + '<|stop|>\n\n' }}
  {%- if m.tool_calls %}
    {{- {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments} | tojson }}
  {%- else %}{{ m.content | trim }}{% endif %}
  {{- '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant<|stop|>\n\n' }}{% endif %}""",
}


def make_tokenizer(template):
    """It encodes "hello" as one token, has "he" and "llo" too, and opens a text with BOS unless told not to."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    merges = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo")]
    symbols = [BOS, END, OTHER_END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    tokenizer.add_special_tokens([BOS, END, OTHER_END, "<|start|>", "<|stop|>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=BOS, eos_token=END, chat_template=template)


def hermes_call(name, **arguments):
    """Spaced and ordered as no template would write it."""
    return "<tool_call>" + json.dumps({"arguments": arguments, "name": name}, separators=(" ,", ":")) + "</tool_call>"


class ScriptedEngine:
    """`script(trajectory, turn)` gives a reply: a text, one character per token and then ended, or its tokens.

    No two tokens get the same log-prob, so each can be followed into the samples.
    """

    def __init__(self, tokenizer, script, end=END, hidden=()):
        self.calls, self.batches, self._end = [], [], end
        self._tokenizer, self._script, self._serials, self._gathering = tokenizer, script, count(1), False
        self._hidden = {tokenizer.get_vocab().get(token) for token in (BOS, END, OTHER_END, *hidden)}

    async def generate(self, request):
        if not self._gathering:
            self.batches.append([])
        self.batches[-1].append(request.id)
        self._gathering = True
        await asyncio.sleep(0)
        self._gathering = False
        reply = self._script(*map(int, request.id.rpartition("/")[2].split("#")))
        reply = await reply if asyncio.iscoroutine(reply) else reply
        pieces = [*reply, self._end] if isinstance(reply, str) else reply
        whole = [token for piece in pieces for token in self._tokenizer.encode(piece, add_special_tokens=False)]
        tokens, text, stopped = [], "", False
        for token in whole[: request.sampling.max_new_tokens]:
            tokens.append(token)
            text = self._tokenizer.decode([token for token in tokens if token not in self._hidden])
            if stopped := any(stop in text for stop in request.sampling.stop):
                break
        generation = Generation(
            tokens=tokens,
            log_probs=[-float(next(self._serials)) for _ in tokens],
            versions=[0] * len(tokens),
            text=text,
            status=Status.COMPLETED if stopped or tokens == whole else Status.TRUNCATED,
        )
        self.calls.append((request, generation))
        return generation

    async def close(self):
        pass


@dataclass
class Result:
    samples: list
    metrics: dict
    engine: ScriptedEngine
    scored: list

    @property
    def inputs(self):
        return [list(request.tokens) for request, _ in self.engine.calls]

    @property
    def replies(self):
        return [generation.tokens for _, generation in self.engine.calls]

    def assert_trains_what_was_sampled(self):
        """Each sampled token is trained once, after exactly the ids that the engine had before it."""
        sampled = {
            log_prob: [*request.tokens, *reply.tokens[: index + 1]]
            for request, reply in self.engine.calls
            for index, log_prob in enumerate(reply.log_probs)
        }
        trained = [
            (float(sample.rollout_log_probs[index]), sample.tokens[: index + 1].tolist())
            for sample in self.samples
            for index in sample.loss_mask.nonzero()[0]
        ]
        assert sampled
        assert sorted(trained) == sorted(sampled.items())


class Harness:
    """One prompt and an agent. `settings` go to whichever config has them. It writes to the working directory.

    `template` is a template's text, the name of one in `TEMPLATES`, or a tokenizer.
    """

    def __init__(self, template="chatml", question="Hi.", lockstep=False, stop_tokens=(), **settings):
        Path("prompts.jsonl").write_text(json.dumps({"input": question, "label": "7", "metadata": {"level": 3}}))
        settings = {
            "prompt_data": "prompts.jsonl",
            "rollout_batch_size": 1,
            "n_samples_per_prompt": 1,
            "max_reward_error_share": 1,
        } | settings
        config, data, self._rollout = (
            kind(**{name: settings.pop(name) for name in kind.model_fields if name in settings})
            for kind in (AgentConfig, DataConfig, RolloutConfig)
        )
        assert not settings
        self.tokenizer = tokenizer = (
            make_tokenizer(TEMPLATES.get(template, template)) if isinstance(template, str) else template
        )
        ends = [END, OTHER_END] if isinstance(template, str) else [tokenizer.eos_token]
        toolbox, taskset = Toolbox(config), load_taskset(config)
        self.data = load_data(
            data,
            tokenizer,
            seed=0,
            max_prompt_tokens=4095,
            tools=toolbox.schemas,
            takes_turns=True,
            given_rows=taskset and taskset.rows,
        )
        self.agent = build_agent(
            config,
            toolbox=toolbox,
            data=self.data,
            tokenizer=tokenizer,
            stop_token_ids=tokenizer.convert_tokens_to_ids([*ends, *stop_tokens]),
            context_length=4096,
            args="the args",
            lockstep=lockstep,
            taskset=taskset,
        )

    def run(self, script, *, evaluate=False):
        """`script` is as for `ScriptedEngine`, or a list of every trajectory's replies."""
        ids, text = self.data.end_of_turn
        end = text or self.tokenizer.decode([min(ids)]) if ids or text else END
        replies = script if callable(script) else lambda _, turn: script[turn]
        engine = ScriptedEngine(self.tokenizer, replies, end, hidden=[end])
        bus, scored = MemoryBus(), []

        async def reward(sample):
            scored.append(sample)
            return float(sample.label in sample.response)

        async def main():
            task = SimpleNamespace(
                prompts=self.data.train,
                eval_sets={"heldout": [self.data.train.draw(0)]},
                rewards=Rewards(RewardConfig(), function=reward),
                group_filter=None,
                agent=self.agent,
                connect=lambda runtime: None,
            )
            config = JobConfig.model_construct(**dict(self._rollout))
            rollout = Rollout(
                SimpleNamespace(config=config, bus=bus, runtime=None, rank=0, task=lambda: task, engine=lambda: engine)
            )
            try:
                async with asyncio.timeout(240):
                    if evaluate:
                        return [], await rollout.evaluate()
                    _, metrics = await rollout.produce(1)
                    return [
                        sample for group in await read_step(bus, 1, "test", []) for sample in group.samples
                    ], metrics
            finally:
                await rollout.close()

        return Result(*asyncio.run(main()), engine, scored)

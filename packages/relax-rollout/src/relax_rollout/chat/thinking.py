"""The markers around a model's thinking."""

import re

THINKING_TAGS = {
    "<think>": "</think>",  # DeepSeek, Qwen, GLM and most others
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
}
# gpt-oss thinks in its analysis channel, and answers in its final one, whose header may name a format.
THINKING_START = re.compile("|".join(map(re.escape, [*THINKING_TAGS, "<|channel|>analysis"])))
THINKING_END = re.compile(
    "|".join([*map(re.escape, THINKING_TAGS.values()), r"<\|channel\|>final[^<]*(?:<\|constrain\|>\w+)?<\|message\|>"])
)


def opens_thinking(prompt: str) -> bool:
    """Whether the response to this prompt starts inside a thinking block."""
    return prompt.rstrip().endswith(tuple(THINKING_TAGS))

"""A family's tool calls through the app, on the real engine and trainer."""

import json
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from end_to_end.jobs import column, succeeded, write_rows
from published_templates import source, tokenizer_for


def save_scripted_model(folder, template, call, call_end):
    """After any token it writes `call`, then `call_end`, and then goes on: only the run can know to stop there."""
    tokenizer = tokenizer_for(source(template))
    tokenizer.add_tokens([call])
    call, call_end = tokenizer.convert_tokens_to_ids([call, call_end])
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, **shape))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.zero_()
        embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
        embedding[:, 0], embedding[call, 0], embedding[call, 1] = 1, 0, 1
        head[call, 0] = head[call_end, 1] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("template", "call", "call_end"),
    [
        ("gptoss", '<|channel|>commentary to=functions.calculator<|message|>{"expression":"3+4"}', "<|call|>"),
        ("gemma4_v5", '<|tool_call>call:calculator{expression: <|"|>3+4<|"|>}<tool_call|>', "<|tool_response>"),
    ],
)
def test_a_call_ends_at_its_own_stop_token_and_runs(job, template, call, call_end):
    save_scripted_model("scripted", template, call, call_end)
    write_rows("asked.jsonl", [{"input": "What is 3+4?", "label": "7"}])
    outcome = job.command(
        "--hf-checkpoint scripted --device cpu --prompt-data asked.jsonl --rm-type math --apply-chat-template "
        "--agent-tools builtin:calculator --max-turns 3 --rollout-max-response-len 20 --save run --num-rollout 1 "
        "--rollout-batch-size 1 --n-samples-per-prompt 2"
    )
    succeeded(outcome)

    row = json.loads(Path("run/samples/1.jsonl").read_text().splitlines()[0])
    assert [turn["content"] for turn in row["turns"]] == [call, "7", call, "7", call]
    assert [column("run", f"rollout/{name}")[1] for name in ("branches", "response_length")] == [1, 6]
    assert column("run", "train/logprob_gap")[1] < 1e-4

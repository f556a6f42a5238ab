from dataclasses import replace

from transformers import AutoTokenizer

from relax_backends import ModelConfig, inspect_model
from relax_backends.engine.requests import generation_of, new_job
from relax_core import Request, SamplingParams, Status


def test_response_text_keeps_special_tokens_but_for_those_that_stop_it(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    tokenizer.add_tokens(["</think>", "<|done|>"], special_tokens=True)
    spec = replace(inspect_model(ModelConfig(hf_checkpoint=str(tiny_model()), device="cpu")), tokenizer=tokenizer)
    sampling = SamplingParams(max_new_tokens=20, stop_token_ids=(tokenizer.convert_tokens_to_ids("<|done|>"),))

    for ending in (tokenizer.eos_token, "<|done|>"):
        job = new_job(Request(id="r", tokens=[5], sampling=sampling, seed=0), spec, 100)
        job.tokens += tokenizer.encode(f"hm</think>7{ending}", add_special_tokens=False)
        assert generation_of(job, Status.COMPLETED, spec).text == "hm</think>7"

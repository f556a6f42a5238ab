"""The teacher behind a URL, against a real SGLang server."""

import asyncio
import json
import shutil

import numpy as np
import pytest

from relax_backends.remote_teacher import RemoteTeacher, check_teacher
from relax_backends.sglang.api import call_blocking
from relax_core import InputError, Prompt, RunError, Sample
from sglang_servers import TIMEOUT, shared_engine, shared_url, spec_of
from tiny_models import CONTEXT, VOCAB_SIZE, reference_log_probs, shared_reference
from token_set_checks import assert_gives_its_top_k, samples_with_sets

pytestmark = pytest.mark.backends


@pytest.fixture(scope="module")
def url(tiny_model):
    async def restore_weights():
        await (await shared_engine(tiny_model())).close()

    asyncio.run(restore_weights())
    return shared_url(tiny_model())


def episode(rng, prompt, lengths):
    """Sampled and observed stretches in turn."""
    sample = Sample.from_prompt(Prompt(tokens=prompt))
    for turn, length in enumerate(lengths):
        tokens = rng.integers(VOCAB_SIZE, size=length).tolist()
        if turn % 2:
            sample.append_observed(tokens)
        else:
            sample.append_sampled(tokens, [0.0] * length, [0] * length)
    return sample


def test_remote_teacher_agrees_with_transformers(tiny_model, url):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(VOCAB_SIZE, size=length).tolist() for length in (1, 7, 300)]
    shapes = [(), (1,), (20,), (5, 9, 4), (3, 2), (200, 1, 1)]
    samples = [episode(rng, prompt, shape) for prompt in prompts for shape in shapes * 3]
    teacher = RemoteTeacher(url + "/generate", timeout=TIMEOUT)

    for _ in ("cold", "cached"):
        for sample, found in zip(samples, teacher.log_probs(samples, 1.0), strict=True):
            expected = np.zeros(len(sample.tokens))
            if sample.response_length:
                expected[1:] = reference_log_probs(shared_reference(tiny_model()), sample.tokens.tolist())[0].detach()
            np.testing.assert_allclose(found, expected * sample.loss_mask, atol=1e-4, rtol=0)


@pytest.mark.parametrize("k", [1, 5, VOCAB_SIZE])
def test_remote_teacher_gives_its_top_k(tiny_model, url, k):
    assert_gives_its_top_k(RemoteTeacher(url, timeout=TIMEOUT), tiny_model(), samples_with_sets(tiny_model()), k)


def test_remote_teacher_accepts_a_student_of_another_family_up_to_the_servers_limit(tiny_model, url):
    student = spec_of(tiny_model("gpt2"))
    assert student.architecture.model_type != spec_of(tiny_model()).architecture.model_type
    limit = call_blocking(url, "/server_info", timeout=TIMEOUT)["max_req_input_len"]
    check_teacher(url, student, longest=limit - 1)
    with pytest.raises(InputError, match=f"takes {limit - 1} tokens"):
        check_teacher(url, student, longest=limit)


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["Q"], vocabulary["Z"] = vocabulary["Z"], vocabulary["Q"]


def drop_last_token(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    del vocabulary[max(vocabulary, key=vocabulary.get)]


def fold_case(tokenizer):
    tokenizer["normalizer"] = {"type": "Lowercase"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [(swap_two_tokens, "is 'Q' there and 'Z' here"), (drop_last_token, "'' here"), (fold_case, "splits the same")],
)
def test_remote_teacher_refuses_another_tokenizer(tiny_model, url, tmp_path, change, cause):
    file = shutil.copytree(tiny_model(), tmp_path / "student") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    change(tokenizer)
    file.write_text(json.dumps(tokenizer))

    with pytest.raises(InputError, match=f"{url} has another tokenizer.*{cause}"):
        check_teacher(url, spec_of(file.parent))


def test_remote_teacher_never_scores_part_of_a_sample(tiny_model, url):
    spec = spec_of(tiny_model())
    with pytest.raises(InputError, match=f"a sample may have {2 * CONTEXT}"):
        check_teacher(url, spec, longest=2 * CONTEXT)
    with pytest.raises(RunError, match=f"{url}.*longer than"):
        RemoteTeacher(url, timeout=TIMEOUT).log_probs([episode(np.random.default_rng(0), [2], [2 * CONTEXT])], 1)

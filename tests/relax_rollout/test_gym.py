"""Sources and graders from the real reasoning-gym package."""

import asyncio
import gc
import re
import sys
from dataclasses import replace

import psutil
import pytest

from relax_core import InputError, Prompt, RunError, Sample
from relax_rollout import DataConfig, RewardConfig, Rewards, load_data
from relax_rollout.data import loading
from relax_rollout.gym import source
from relax_rollout.gym.generator import BLOCK, ENTRY_KEY, Generator, Request
from relax_rollout.gym.grader import grade
from relax_rollout.gym.source import GymSource, GymWorker

factory = pytest.importorskip("reasoning_gym.factory")

SUMS = "reasoning-gym:chain_sum?max_terms=2&min_digits=3"
REFUSED = {"codeio", "composite"}
WITHOUT_LABEL = {"boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"}
QUICKER = {"knight_swap": "?max_nodes=6", "futoshiki": "?max_board_size=4"}


class ByteTokenizer:
    bos_token_id = None
    chat_template = None

    def __call__(self, texts, **options):
        return {"input_ids": [list(text.encode()) for text in texts]}


@pytest.fixture(scope="module")
def worker():
    return GymWorker()


@pytest.fixture
def load(worker, monkeypatch):
    monkeypatch.setattr(loading, "GymWorker", lambda: worker)  # Starting one takes a second.

    def load(prompt_data=None, *, seed=0, **options):
        config = DataConfig(prompt_data=prompt_data, **options)
        return load_data(config, ByteTokenizer(), seed=seed, max_prompt_tokens=10_000)

    return load


def entry_of(name, worker, key="0"):
    return GymSource(f"reasoning-gym:{name}", worker).fresh_row(key, 1).columns["metadata"][ENTRY_KEY]


def score(prompt, responses, *, options=None, **settings):
    async def run():
        rewards = Rewards(RewardConfig(**settings), **options or {})
        rewards.check([prompt])
        samples = [Sample.from_prompt(prompt) for _ in responses]
        for sample, response in zip(samples, responses, strict=True):
            sample.response = response
        try:
            return await rewards.score([asyncio.sleep(0, sample) for sample in samples])
        finally:
            await rewards.close()

    return asyncio.run(run())


def test_gym_gives_fresh_prompts_past_an_epoch_by_seed_and_index(load):
    stream, indices = load(SUMS).train, [*range(40), *range(1000, 1040), 10**15]
    prompts = [stream.draw(index) for index in indices]
    assert len({prompt.id for prompt in prompts}) == len({prompt.text for prompt in prompts}) == len(indices)
    for prompt in prompts:
        left, sign, right = re.search(r"(\d{3,4}) ([+-]) (\d{3,4}) =", prompt.text).groups()
        assert int(prompt.label) == int(left) + int(sign + right)
    again, other = load(SUMS).train, load(SUMS, seed=1).train
    assert [again.draw(index).id for index in reversed(indices)] == [prompt.id for prompt in reversed(prompts)]
    assert again.fingerprint == stream.fingerprint != other.fingerprint
    assert other.draw(0).text != prompts[0].text


def test_gym_is_the_same_in_any_process_and_order(monkeypatch):
    """These follow the order of a set of strings, or draw from a global generator."""
    names = ["isomorphic_strings", "ransom_note", "polynomial_multiplication", "list_functions", "pool_matrix"]
    asked, found = [(name, str(key)) for name in names for key in range(12)], []
    for hash_seed, order in (("1", asked), ("2", asked[::-1])):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        worker = GymWorker()
        found.append({(name, key): entry_of(name, worker, key).question for name, key in order})
    assert found[0] == found[1]


def test_gym_holds_out_questions_of_a_small_space_whatever_the_options(load, caplog):
    sets = {"bits": "reasoning-gym:count_bits/heldout?max_n=30"}
    data = load("reasoning-gym:count_bits?max_n=29", eval_prompt_data=sets, seed=3)
    held_out, trained = [prompt.text for prompt in data.evals["bits"]], list(map(data.train.draw, range(250)))
    texts = {prompt.text for prompt in trained}
    assert len(held_out) == len(set(held_out))
    assert texts.isdisjoint(held_out)
    assert len(texts) + sum("30" not in text for text in held_out) == 29
    assert len({prompt.id for prompt in trained}) == len(texts)
    assert f"only {len(held_out)} distinct questions" in caplog.text


def test_gym_held_out_set_is_the_same_for_every_seed(load):
    sets = {"sums": SUMS.replace("?", "/heldout?")}
    whole = [prompt.text for prompt in load(eval_prompt_data=sets).evals["sums"]]
    few = [prompt.text for prompt in load(eval_prompt_data=sets, eval_max_prompts=30, seed=5).evals["sums"]]
    assert (len(set(whole)), few) == (200, whole[:30])


def test_gym_mixes_with_other_sources(load):
    stream = load([{"path": SUMS, "weight": 2}, "reasoning-gym:gcd", "builtin:last-digit/heldout"]).train
    names = [stream.draw(index).source for index in range(8)]
    assert [names.count(name) for name in ("chain_sum", "gcd", "last-digit/heldout")] == [4, 2, 2]


def test_gym_replaces_an_overlong_prompt(load, caplog):
    free, limited = (load("reasoning-gym:chain_sum", rollout_max_prompt_len=limit).train for limit in (None, 80))
    pairs = [(free.draw(index), limited.draw(index)) for index in range(60)]
    assert all(len(kept.tokens) <= 80 and (len(first.tokens) > 80 or first.id == kept.id) for first, kept in pairs)
    assert 80 == limited.longest < max(len(first.tokens) for first, _ in pairs) <= free.longest < 300
    assert caplog.text.count("was replaced by another") == 1
    with pytest.raises(InputError, match="100 prompts in a row are longer than 20 tokens"):
        load(SUMS, rollout_max_prompt_len=20)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("chain_sums", "Did you mean 'chain_sum'"),
        ("chain_sum?max_term=3", "Did you mean 'max_terms'"),
        ("chain_sum?max_terms=many", "max_terms cannot be 'many'"),
        ("chain_sum?max_terms=1", "refuses its options: max_terms must be"),
        ("chain_sum?max_terms=3&max_terms=4", "given twice"),
        ("chain_sum?max_terms", "OPTION=VALUE"),
        ("chain_sum?max_terms=3/heldout", "NAME/heldout, and then"),
        ("chain_sum?seed=3", "Set --seed"),
        ("chain_sum/heldout", "is for evaluation"),
        ("composite", "List them as sources"),
        ("codeio", "running programs"),
    ],
)
def test_gym_refuses_mistakes(load, name, message):
    with pytest.raises(InputError, match=message):
        load(f"reasoning-gym:{name}")


def test_gym_refuses_a_space_too_small_to_split(load):
    one = "?min_n=5&max_n=5"
    with pytest.raises(InputError, match="too few questions"):
        load(f"reasoning-gym:count_bits{one}", eval_prompt_data={"a": f"reasoning-gym:count_bits/heldout{one}"})


def test_gym_converts_options_to_their_types(worker):
    options = '?task_types=["date"]&min_date=2001-01-01&max_date=2001-12-31'
    assert "2001" in entry_of(f"time_intervals{options}", worker).question
    assert "q" in entry_of('polynomial_multiplication?variables=["p","q"]&min_terms=4', worker).answer


def test_gym_names_the_missing_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(InputError, match="needs the extra reasoning-gym"):
        load(SUMS)


def test_gym_stops_at_a_generator_that_hangs_and_leaves_no_process(monkeypatch):
    before = set(psutil.Process().children())
    monkeypatch.setattr(source, "_SECONDS_A_BLOCK", 0.01)
    with pytest.raises(RunError, match="the generator took more than"):
        entry_of("count_primes?max_n=100000000", GymWorker())
    monkeypatch.undo()
    entry_of("gcd", GymWorker())
    gc.collect()
    assert set(psutil.Process().children()) <= before


def test_gym_every_generator_takes_its_answer_and_runs_none(worker, tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    for name in sorted(factory.DATASETS.keys() - REFUSED):
        entry = entry_of(name + QUICKER.get(name, ""), worker)
        assert entry.answer is None if name in WITHOUT_LABEL else grade(entry, entry.answer) == 1, name
        assert all(grade(entry, text) < 0.5 for text in ("I do not know", code, f"sin({code!r})")), name
        assert not list(tmp_path.iterdir()), name
        for text in ("nan", "nan + nani", "inf", "0", "0.", "-", "None"):
            is_right = text.rstrip(".") == str(entry.answer).removesuffix(".0")
            assert is_right or 0 <= grade(entry, text) < 1, (name, text)


def test_gym_takes_a_probability_only_whole(worker):
    entry = replace(entry_of("coin_flip", worker), answer="0.3125")
    assert [grade(entry, text) for text in ("5/16", "0.31251", "0.31", "0.3", "0", "1/0")] == [1, 1, 0, 0, 0, 0]
    assert grade(replace(entry, answer="3.05e-05"), "0") == 0


def test_gym_skips_an_integral_that_its_generator_could_not_solve(worker):
    entries = worker.generate("", Request(Generator("intermediate_integration", ()), 1, False, BLOCK))
    assert entries
    assert not [entry.answer for entry in entries if "Integral" in entry.answer]


def test_gym_refuses_to_evaluate_on_training_questions(load):
    sets = {"sums": "reasoning-gym:chain_sum?max_terms=3"}
    with pytest.raises(InputError, match=r"Write reasoning-gym:chain_sum/heldout\?max_terms=3"):
        load(SUMS, eval_prompt_data=sets)
    assert len(load("reasoning-gym:gcd", eval_prompt_data=sets, eval_max_prompts=2).evals["sums"]) == 2


def test_gym_graders_still_read_lists_and_expressions(worker):
    spiral, integral = entry_of("spiral_matrix", worker), entry_of("intermediate_integration", worker)
    assert grade(spiral, f"[{spiral.answer.replace(' ', ', ')}]") == 0.1
    assert grade(integral, f"2.5 + ({integral.answer})") == 1


def test_gym_graders_refuse_an_answer_that_would_pass_every_puzzle(worker):
    assert grade(entry_of("puzzle24", worker), "6 + 6 + 6 + 6") < 0.5
    halting = entry_of("game_of_life_halting", worker)
    assert grade(halting, str(halting.answer == "False")) == 0


def test_gym_reward_finds_the_answer_and_reports_accuracy(load):
    prompt = load(SUMS).train.draw(0)
    right = prompt.label
    responses = [f" {right}\n", f"<think>1</think>So <answer>{right}</answer>", rf"\boxed{{{right}}}"]
    responses += [f"It is {right}", f"<think>{right}", "none"]
    samples = score(prompt, responses, reward_workers=1)
    assert [sample.reward for sample in samples] == [1, 1, 1, len(right) / (6 + len(right)), 0, 0]
    assert [sample.reward_extras["acc"] for sample in samples] == [1, 1, 1, 0, 0, 0]
    assert [sample.reward for sample in score(prompt, responses[2:4], reward_key="acc", reward_workers=1)] == [1, 0]


def test_gym_reward_blames_an_answer_that_hangs_the_grader(load):
    prompt = load("reasoning-gym:countdown").train.draw(0)
    hung, right = score(prompt, ["9**9**9**9", prompt.label], reward_timeout=2, reward_workers=2)
    assert (hung.reward, hung.error, hung.fault.partition(":")[0]) == (0, None, "timeout")
    assert (right.reward, right.fault) == (1, None)


@pytest.mark.parametrize(("gym_only", "by_rule"), [(True, True), (False, False)])
def test_gym_rule_of_the_run_is_for_the_other_data(load, gym_only, by_rule):
    prompt = load(SUMS).train.draw(0)
    (sample,) = score(prompt, [f"It is {prompt.label}"], rm_type="gsm8k", options={"gym_only": gym_only})
    assert (sample.reward == 1) == by_rule


def test_gym_grader_is_not_replaced_by_a_judge_that_no_reward_names(load):
    with pytest.raises(InputError, match="no reward asks the judge"):
        score(load(SUMS).train.draw(0), ["1"], genrm_model_path="a-judge")


def test_gym_reward_takes_no_entry_from_a_file():
    prompt = Prompt(tokens=[1], metadata={ENTRY_KEY: {"pickled": "text"}})
    with pytest.raises(InputError, match="only the prompts of a reasoning-gym"):
        score(prompt, ["1"], rm_type="reasoning_gym")

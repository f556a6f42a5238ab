"""`StepLoss` against the plain loops of `paper_objectives`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from relax_core import (
    AlgorithmConfig,
    JobConfig,
    Prompt,
    RunError,
    Sample,
    Status,
    TokenLoss,
    get_algorithm,
    register_algorithm,
)
from relax_core.algorithms.objective import StepLoss

from .paper_objectives import Recipe, Token, prompt_average, step_loss

KL_TYPES = ("k1", "k2", "k3", "low_var_kl")
CASES = {
    "grpo": ({}, Recipe()),
    "narrow": ({"eps_clip": 0.1}, Recipe(low=0.1, high=0.1)),
    "dapo": ({"advantage_estimator": "dapo"}, Recipe(high=0.28, per_token=True)),
    "gspo": ({"advantage_estimator": "gspo"}, Recipe("sequence", low=3e-4, high=4e-4)),
    "sapo": ({"advantage_estimator": "sapo"}, Recipe("gate")),
    "sapo_taus": (
        {"advantage_estimator": "sapo", "sapo_tau_pos": 0.5, "sapo_tau_neg": 3},
        Recipe("gate", tau_pos=0.5, tau_neg=3),
    ),
    "cispo": ({"advantage_estimator": "cispo"}, Recipe("cispo", low=1, high=4, per_token=True)),
    "cispo_narrow": (
        {"advantage_estimator": "cispo", "eps_clip": 0.1, "eps_clip_high": 0.3},
        Recipe("cispo", low=0.1, high=0.3, per_token=True),
    ),
    "rloo": ({"advantage_estimator": "rloo"}, Recipe("reinforce", constant=1)),
    "reinforce_plus_plus": ({"advantage_estimator": "reinforce_plus_plus"}, Recipe()),
    "reinforce_plus_plus_baseline": (
        {"advantage_estimator": "reinforce_plus_plus_baseline", "kl_loss_coef": 0.2},
        Recipe(kl="k2", kl_coef=0.2),
    ),
    "dr_grpo": ({"advantage_estimator": "dr_grpo"}, Recipe(constant=1)),
    "dr_grpo_per_token": (
        {"advantage_estimator": "dr_grpo", "calculate_per_token_loss": True},
        Recipe(per_token=True),
    ),
    "gdpo": ({"advantage_estimator": "gdpo"}, Recipe()),
    "dppo": ({"advantage_estimator": "dppo"}, Recipe("dppo", per_token=True)),
    "dppo_narrow": (
        {"advantage_estimator": "dppo", "dppo_mask_low": 1e-4, "dppo_mask_high": 3e-4, "dppo_kl_coef": 0.1},
        Recipe("dppo", low=1e-4, high=3e-4, drift_coef=0.1, per_token=True),
    ),
    "by_prompt": ({"loss_aggregation": "prompt", "entropy_coef": 0.1}, Recipe(by_prompt=True, entropy_coef=0.1)),
    "opsm": ({"use_opsm": True, "opsm_delta": 0.2, "kl_loss_coef": 0.1}, Recipe(opsm=0.2, kl_coef=0.1)),
    "opsm_wide": ({"use_opsm": True, "opsm_delta": 0.6}, Recipe(opsm=0.6)),
    **{
        f"tis_{level}_{mode}": (
            {"use_tis": True, "tis_clip_low": 0.9, "tis_clip": 1.3, "tis_level": level, "tis_mode": mode},
            Recipe(tis=(0.9, 1.3), tis_level=level, tis_masks=mode == "mask"),
        )
        for level in ("token", "sequence", "geometric")
        for mode in ("clip", "mask")
    },
    "dual_clip": ({"eps_clip_c": 1.5}, Recipe(dual=1.5)),
    "entropy": ({"entropy_coef": 0.3}, Recipe(entropy_coef=0.3)),
    "tis": ({"use_tis": True, "tis_clip_low": 0.8, "tis_clip": 1.3}, Recipe(tis=(0.8, 1.3))),
    **{kl: ({"kl_loss_coef": 0.2, "kl_loss_type": kl}, Recipe(kl=kl, kl_coef=0.2)) for kl in KL_TYPES},
    "unbiased_kl": (
        {"kl_loss_coef": 0.2, "kl_loss_type": "k3", "use_unbiased_kl": True},
        Recipe(kl="k3", kl_coef=0.2, unbiased=True),
    ),
    "kl_measured_only": ({"use_kl_loss": True}, Recipe()),
    "together": (
        {"calculate_per_token_loss": True, "use_tis": True, "kl_loss_coef": 0.1, "entropy_coef": 0.05},
        Recipe(per_token=True, tis=(0, 2), kl_coef=0.1, entropy_coef=0.05),
    ),
}
# Length, advantage and mean log-ratio: each sign of advantage meets each side of the clip.
ROWS = [(1, 1.2, 0.5), (3, -0.7, -0.5), (20, -1.1, 0.3), (7, 0.0, 0.1), (6, 0.4, -0.3), (4, 0.9, 0.0)]


def configured(**settings):
    defaults = get_algorithm(settings.get("advantage_estimator", "grpo")).defaults
    return AlgorithmConfig(**{k: v for k, v in defaults.items() if k in AlgorithmConfig.model_fields} | settings)


class Batch:
    """Off-policy samples, with the log-probs and entropies that a trainer would find for them."""

    def __init__(self, rows=ROWS, dtype=torch.float64):
        rng = np.random.default_rng(0)
        self.samples, self.now, self.entropy = [], {}, {}
        for index, (length, advantage, shift) in enumerate(rows):
            # Trajectory ids repeat between groups, and an untrained token interrupts each response.
            sample = Sample.from_prompt(Prompt(tokens=[1, 2]), group_id=index // 2, trajectory_id=index % 2)
            sample.append_sampled([3] * (length + 1), [0] * (length + 1), [0] * (length + 1))
            sample.loss_mask[2 + length // 2] = False
            size, sample.reward = len(sample.tokens), 1.0
            sample.log_probs = rng.uniform(-9, -6, size).astype(np.float32)
            sample.rollout_log_probs = sample.log_probs + rng.normal(0, 0.5, size).astype(np.float32)
            sample.ref_log_probs = sample.log_probs + rng.normal(0, 2, size).astype(np.float32)
            sample.advantages = (sample.loss_mask * advantage).astype(np.float32)
            noise = rng.normal(0, 0.4, length)
            now = sample.log_probs[sample.loss_mask] + shift + noise - noise.mean()
            self.now[sample] = torch.tensor(now, dtype=dtype, requires_grad=True)
            self.entropy[sample] = torch.tensor(rng.uniform(0, 2, length), dtype=dtype, requires_grad=True)
            self.samples.append(sample)

    def ours(self, config, size=99):
        loss, total, figures = StepLoss(self.samples, config, 1.0), 0, {}
        order = loss.forwarded[::-1]
        for start in range(0, len(order), size):
            part = order[start : start + size]
            value, shares = loss(part, *(torch.cat([found[s] for s in part]) for found in (self.now, self.entropy)))
            total = total + value
            figures = {name: figures.get(name, 0) + float(share) for name, share in shares.items()}
        self.figures = figures
        return self._with_gradient(total)

    def papers(self, recipe, old=lambda sample: sample.log_probs[sample.loss_mask]):
        trajectories = {}
        for sample in self.samples:
            fields = (sample.rollout_log_probs, sample.ref_log_probs, sample.advantages)
            columns = [old(sample).tolist(), *(field[sample.loss_mask].tolist() for field in fields)]
            tokens = map(Token, self.now[sample], self.entropy[sample], *columns)
            trajectories.setdefault((sample.group_id, sample.trajectory_id), []).extend(tokens)
        if recipe.by_prompt:
            groups = {group: [own for (g, _), own in trajectories.items() if g == group] for group, _ in trajectories}
            return self._with_gradient(prompt_average(list(groups.values()), recipe))
        return self._with_gradient(step_loss(list(trajectories.values()), recipe))

    def _with_gradient(self, loss):
        leaves = [*self.now.values(), *self.entropy.values()]
        return loss.detach(), torch.cat(torch.autograd.grad(loss, leaves, materialize_grads=True))


@pytest.mark.parametrize("case", CASES)
def test_objective_matches_the_papers_off_policy_in_any_micro_batches(case):
    settings, recipe = CASES[case]
    batch = Batch()
    expected = batch.papers(recipe)
    for size in (1, 2, 4, 99):
        torch.testing.assert_close(batch.ours(configured(**settings), size), expected)


@pytest.mark.parametrize("case", ["grpo", "dapo", "sapo", "together", "dr_grpo", "by_prompt"])
def test_objective_counts_a_branched_trajectory_once(case):
    settings, recipe = CASES[case]
    batch = Batch([(2, 1.0, 0.1), (5, -1.0, 0.1), (9, 1.0, -0.1)])
    batch.samples[2].group_id = 0
    for size in (1, 3):
        torch.testing.assert_close(batch.ours(configured(**settings), size), batch.papers(recipe))


@pytest.mark.parametrize("name", ["grpo", "gspo"])
@pytest.mark.parametrize(
    ("advantage", "shift", "clipped"), [(1, 0.5, True), (1, -0.5, False), (-1, 0.5, False), (-1, -0.5, True)]
)
def test_objective_clips_only_moves_in_the_advantages_direction(name, advantage, shift, clipped):
    batch = Batch([(1, advantage, shift)])
    _, gradient = batch.ours(configured(advantage_estimator=name))
    assert (not gradient.any(), batch.figures["clip_fraction"]) == (clipped, clipped)


def test_objective_of_dr_grpo_divides_by_the_response_limit():
    batch, config = Batch(), JobConfig(advantage_estimator="dr_grpo", rollout_max_response_len=50)
    torch.testing.assert_close(batch.ours(config), batch.papers(Recipe(constant=50)))


@pytest.mark.parametrize(
    ("advantage", "engine", "trainer", "masked"),
    [
        (1, 0.5, 0.75, True),
        (-1, 0.5, 0.75, False),
        (-1, 0.9, 0.65, True),
        (1, 0.9, 0.65, False),
        (1, 0.01, 0.1, False),
    ],
)
def test_objective_of_dppo_masks_by_the_change_in_probability(advantage, engine, trainer, masked):
    batch = Batch([(1, advantage, 0.0)])
    batch.samples[0].rollout_log_probs[:] = np.log(engine)
    batch.now[batch.samples[0]].data.fill_(np.log(trainer))
    _, gradient = batch.ours(configured(advantage_estimator="dppo", dppo_kl_coef=0))
    assert float(gradient[0]) == pytest.approx(0 if masked else -advantage * trainer / engine)


@pytest.mark.parametrize("case", ["grpo", "together", "by_prompt", "dr_grpo"])
def test_objective_masks_truncated_trajectories_as_if_they_were_absent(case):
    settings, recipe = CASES[case]
    batch = Batch()
    batch.samples[2].group_id = 0  # It is now a branch of the first.
    batch.samples[2].status = batch.samples[5].status = Status.TRUNCATED
    found = [batch.ours(configured(mask_truncated_completions=True, **settings), size) for size in (1, 99)]
    batch.samples = [batch.samples[index] for index in (1, 3, 4)]
    torch.testing.assert_close(found, [batch.papers(recipe)] * 2)


def test_objective_shows_a_users_loss_each_samples_group_length_and_status():
    def loss(inputs, config):
        seen.extend(zip(inputs.group_ids.tolist(), inputs.lengths.tolist(), inputs.truncated.tolist(), strict=True))
        return TokenLoss(inputs.log_probs)

    seen, batch = [], Batch([(1, 1.0, 0.0), (2, 1.0, 0.0), (3, 1.0, 0.0)])
    batch.samples[1].status = Status.TRUNCATED
    register_algorithm("curious", replace(get_algorithm("grpo"), loss=loss))
    batch.ours(configured(advantage_estimator="curious"))
    assert seen == [(1, 3, False)] * 3 + [(0, 2, True)] * 2 + [(0, 1, False)]


def test_objective_takes_the_engines_log_probs_as_old_when_asked():
    batch = Batch()
    expected = batch.papers(Recipe(), old=lambda sample: sample.rollout_log_probs[sample.loss_mask])
    torch.testing.assert_close(batch.ours(configured(use_rollout_logprobs=True)), expected)


@pytest.mark.parametrize("name", ["grpo", "gspo", "sapo"])
def test_objective_gives_one_gradient_on_policy(name):
    batch = Batch()
    for sample in batch.samples:
        sample.log_probs = None
    _, expected = batch.papers(Recipe(), old=batch.now.get)
    torch.testing.assert_close(batch.ours(configured(advantage_estimator=name))[1], expected)


@pytest.mark.parametrize(
    ("settings", "forwarded"),
    [({}, 5), ({"use_kl_loss": True}, 5), ({"kl_loss_coef": 0.1}, 6), ({"entropy_coef": -0.1}, 6)],
)
def test_objective_skips_only_samples_that_no_term_trains(settings, forwarded):
    assert len(StepLoss(Batch().samples, configured(**settings), 1.0).forwarded) == forwarded


def test_objective_forwards_one_sample_to_measure_the_gap():
    batch = Batch([(3, 0.0, 0.1), (2, 0.0, 0.1)])
    _, gradient = batch.ours(configured())
    first = batch.samples[0]
    gap = np.abs(batch.now[first].detach().numpy() - first.rollout_log_probs[first.loss_mask]).mean()
    assert batch.figures["logprob_gap"] == pytest.approx(gap)
    assert not gradient.any()


def test_objective_diagnostics_add_up_to_token_means():
    batch = Batch()
    batch.ours(configured(entropy_coef=0.1), size=2)
    assert batch.figures["entropy"] == pytest.approx(torch.cat(list(batch.entropy.values())).mean().item())


@pytest.mark.parametrize("case", CASES)
def test_objective_stays_finite_at_extreme_log_ratios(case):
    batch = Batch([(2, advantage, shift) for advantage in (1, -1, 0) for shift in (-200, 200)], torch.float32)
    batch.samples[0].rollout_log_probs -= 200
    loss, gradient = batch.ours(configured(**CASES[case][0]))
    assert np.isfinite([loss, *gradient, *batch.figures.values()]).all()


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (lambda x: TokenLoss(x.mean()), "loss of 'careless' has shape .*one value a token"),
        (lambda x: TokenLoss(x[:, None]), "loss of 'careless' has shape .*one value a token"),
        (lambda x: TokenLoss(x, {"mean": x.mean()}), "diagnostic 'mean' of 'careless' has shape"),
        (lambda x: TokenLoss(x, {"cap": 2.0}), "diagnostic 'cap' of 'careless' is a float"),
        (lambda x: TokenLoss(x, {"loss": x}), "logs 'loss' itself"),
        (lambda x: TokenLoss(x.detach()), "has no gradient"),
        (lambda x: x, r"Return TokenLoss\(loss\)"),
    ],
)
def test_objective_names_the_mistake_in_a_users_loss(terms, message):
    register_algorithm("careless", replace(get_algorithm("grpo"), loss=lambda inputs, _: terms(inputs.log_probs)))
    with pytest.raises(RunError, match=message):
        Batch().ours(configured(advantage_estimator="careless"))


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("estimator", KL_TYPES)
def test_objective_pulls_toward_the_reference_with_every_kl_estimator(estimator, unbiased):
    # One token of three, with samples in exactly the policy's proportions, so the batch mean is the expectation.
    counts, reference = [5, 3, 2], torch.tensor([0.4, 0.35, 0.25]).log()
    logits = torch.tensor(counts, dtype=torch.float64).log().requires_grad_()
    tokens = torch.arange(3).repeat_interleave(torch.tensor(counts))
    batch = Batch([(1, 0.0, 0.0)] * len(tokens))
    for sample, token in zip(batch.samples, tokens, strict=True):
        sample.log_probs, sample.ref_log_probs[:] = None, reference[token].item()
    loss = StepLoss(batch.samples, configured(kl_loss_coef=1, kl_loss_type=estimator, use_unbiased_kl=unbiased), 1.0)
    (ours,) = torch.autograd.grad(loss(batch.samples, logits.log_softmax(0)[tokens], torch.zeros(10))[0], logits)
    (exact,) = torch.autograd.grad((logits.softmax(0) * (logits.log_softmax(0) - reference)).sum(), logits)
    assert (ours - exact).norm() < (1e-6 if estimator == "k1" else 0.1) * exact.norm()

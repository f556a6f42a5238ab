from relax_app import scores


def evaluated(step, **rewards):
    lengths = {f"eval/{name}/response_length": 4 for name in rewards}
    return {"step": step} | lengths | {f"eval/{name}": reward for name, reward in rewards.items()}


def test_scores_are_not_confused_by_a_reward_key_named_response_length():
    extras = {"rollout/reward": 9, "rollout/reward/response_length": 1}
    extras |= {"eval/a/reward/own": 9, "eval/a/reward/own/response_length": 1}
    assert scores.eval_rewards(evaluated(1, a=0.5) | extras) == {"eval/a": 0.5}


def test_scores_best_step_compares_only_the_same_evaluation_sets(monkeypatch):
    rows = [evaluated(1, easy=0.9), evaluated(2, hard=0.3), evaluated(3, hard=0.2), evaluated(4, hard=None)]
    monkeypatch.setattr(scores, "read_metrics", lambda _: rows)
    assert scores.best_step(None, [1, 2, 3, 4]) == 2

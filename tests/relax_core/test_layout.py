import pytest

from relax_core import ClusterConfig, InputError
from relax_core.layout import Layout

NEEDED = ["rollout", "reference", "advantages", "actor"]
EIGHT_EACH = {"actor": [1, 8], "rollout": [2, 4]}


@pytest.mark.parametrize(
    ("settings", "gpus", "shares"),
    [
        ({"resource": EIGHT_EACH}, 8, {"rollout": 0.4, "actor": 0.6}),
        ({"resource": EIGHT_EACH, "hybrid": True}, 16, {"rollout": 1, "actor": 1}),
        (
            {"resource": EIGHT_EACH | {"reference": [1, 1]}, "fully_async": True},
            17,
            {"rollout": 1, "reference": 1, "advantages": 0, "actor": 1},
        ),
    ],
)
def test_layout_counts_gpus_and_refuses_too_few_with_both_totals(settings, gpus, shares):
    layout = Layout.of(ClusterConfig(**settings), NEEDED)
    assert {role: each.placement.gpus for role, each in layout.roles.items()} == shares
    assert layout.roles["actor"].count == layout.roles["rollout"].count == 8
    layout.require({"GPU": gpus})
    with pytest.raises(InputError, match=f"asks for {gpus} GPUs, and the cluster has {gpus - 1}"):
        layout.require({"GPU": gpus - 1})
    with pytest.raises(InputError, match=f"asks for {gpus + 1} GPUs"):
        layout.require({"GPU": gpus}, engines=9)


def test_layout_asks_where_a_model_goes_when_the_trainer_has_gpus():
    with pytest.raises(InputError, match="also needs reference"):
        Layout.of(ClusterConfig(resource=EIGHT_EACH, fully_async=True), NEEDED)


@pytest.mark.parametrize(("fully_async", "threads"), [(False, 8), (True, 2)])
def test_layout_shares_cores_among_those_that_run_together(fully_async, threads):
    config = ClusterConfig(resource={"actor": [1, 0], "rollout": [2, 0]}, fully_async=fully_async)
    assert Layout.of(config, NEEDED).threads("actor", cores=8, nodes=1) == threads


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"fully_async": True}, "needs --resource"),
        ({"resource": EIGHT_EACH, "colocate": True, "fully_async": True}, "two schedules"),
        ({"resource": {"actor": [1, 0]}}, "rollout is missing"),
        ({"resource": {"actr": [1, 0]}}, "Did you mean 'actor'"),
        ({"resource": EIGHT_EACH | {"reference": [1, 1]}}, "runs in the actor's processes"),
        ({"resource": EIGHT_EACH, "hybrid": True, "offload_train": True}, "offload_train"),
    ],
)
def test_cluster_config_names_the_mistake(settings, said):
    with pytest.raises(ValueError, match=said):
        ClusterConfig(**settings)

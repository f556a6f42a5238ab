import pytest

from relax_core import InputError, JobConfig
from relax_core.layout import Layout
from relax_core.seams.runtime import Placement
from relax_rollout import TaskConfig

NEEDED = JobConfig(kl_coef=0.1).roles
EIGHT_EACH = {"actor": [1, 8], "rollout": [2, 4]}


@pytest.mark.parametrize(
    ("settings", "gpus", "each"),
    [
        ({"resource": EIGHT_EACH}, 8, {"rollout": 1, "actor": 1}),
        ({"resource": EIGHT_EACH, "hybrid": True}, 16, {"rollout": 1, "actor": 1}),
        (
            {"resource": EIGHT_EACH | {"reference": [1, 1]}, "fully_async": True},
            17,
            {"rollout": 1, "reference": 1, "advantages": 0, "actor": 1},
        ),
    ],
)
def test_layout_counts_gpus_and_refuses_too_few_with_both_totals(settings, gpus, each):
    layout = Layout.of(JobConfig(**settings), NEEDED)
    assert {role: processes.placement.gpus for role, processes in layout.roles.items()} == each
    assert layout.roles["actor"].count == layout.roles["rollout"].count == 8
    layout.require({"GPU": gpus})
    with pytest.raises(InputError, match=f"asks for {gpus} GPUs, and the cluster has {gpus - 1}"):
        layout.require({"GPU": gpus - 1})
    with pytest.raises(InputError, match=f"asks? for {gpus + 1}"):
        layout.require({"GPU": gpus}, engines=9)


def test_layout_gives_a_judge_its_own_gpu_beside_colocated_ones():
    needed = TaskConfig(prompt_data="data", advantage_estimator="ppo", genrm_model_path="judge").roles
    layout = Layout.of(JobConfig(resource=EIGHT_EACH | {"genrm": [1, 1]}), needed)
    assert (layout.shares_gpus, layout.gpus(), list(layout.roles)) == (True, 9, ["rollout", "genrm", "actor"])
    assert Layout.of(JobConfig(resource=EIGHT_EACH | {"genrm": [1, 0]}), needed).shares_gpus
    with pytest.raises(InputError, match=r"also needs genrm. Give it \[1, 1\], or \[1, 0\]"):
        Layout.of(JobConfig(resource=EIGHT_EACH), needed)


def nodes_of(placements):
    return "".join(placement.node or "?" for placement in placements)


def test_layout_packs_neighbouring_ranks_and_whole_engines_on_nodes():
    config = JobConfig(resource={"actor": [1, 8], "rollout": [3, 4]}, hybrid=True)
    free = {"a": {"GPU": 6}, "b": {"GPU": 8}, "c": {"GPU": 7}, "cpu": {}}
    placed = Layout.of(config, NEEDED, gpus_per_engine=4).packed(free)
    assert (nodes_of(placed["actor"]), nodes_of(placed["rollout"])) == ("b" * 8, "ca?")
    assert {placement.gpus for placement in placed["rollout"]} == {4}


def test_layout_leaves_a_role_the_only_nodes_that_it_can_use():
    config = JobConfig(resource={"actor": [1, 2], "rollout": [1, 2]}, hybrid=True, node_resources={"rollout": "x"})
    placed = Layout.of(config, NEEDED).packed({"a": {"GPU": 2, "x": 1}, "b": {"GPU": 2}})
    assert (nodes_of(placed["actor"]), nodes_of(placed["rollout"])) == ("bb", "aa")


def test_layout_gives_colocated_engines_the_trainers_gpus_within_a_node():
    layout = Layout.of(JobConfig(resource={"actor": [2, 3], "rollout": [1, 4]}), NEEDED, gpus_per_engine=2)
    assert layout.packed({"a": {"GPU": 8}}).keys() == {"actor"}
    held = [(node, gpu) for node in "ab" for gpu in "457"]
    assert layout.borrowing(held) == [Placement(node=node, borrowed_gpus=("4", "5")) for node in "ab"]
    with pytest.raises(InputError, match=r"3 \+ 1 \+ 1 \+ 1 GPUs hold only 1 of the 2 engines"):
        layout.borrowing([*held[:3], *((node, "0") for node in "bcd")])


def test_layout_refuses_engines_that_do_not_divide_the_gpus():
    with pytest.raises(InputError, match="Give rollout 9 GPUs, or each engine 4"):
        Layout.of(JobConfig(resource=EIGHT_EACH), NEEDED, gpus_per_engine=3)


def test_layout_asks_where_a_model_goes_when_the_trainer_has_gpus():
    with pytest.raises(InputError, match="also needs reference"):
        Layout.of(JobConfig(resource=EIGHT_EACH, fully_async=True), NEEDED)


@pytest.mark.parametrize(("fully_async", "threads"), [(False, 8), (True, 2)])
def test_layout_divides_cores_among_those_that_run_together(fully_async, threads):
    config = JobConfig(resource={"actor": [1, 0], "rollout": [2, 0]}, fully_async=fully_async)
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
def test_job_config_names_the_mistake(settings, said):
    with pytest.raises(ValueError, match=said):
        JobConfig(**settings)

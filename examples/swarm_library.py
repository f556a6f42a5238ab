"""Trains four robots with Global State Prediction to carry a payload to a goal, on gsp-agents and swarm-sim alone."""

from contextlib import closing

from gsp_agents import Actor, ActorConfig, Evaluator, OpenOptions, TrainingLoop, cpu_threads, make_simulator

STEPS = 28_000

config = ActorConfig(
    learning_scheme="DDQN",
    hidden_sizes=(128, 128),
    observation_scaling="transport",
    gamma=0.99,
    n_step=5,
    reward_scale=0.005,
    lr=5e-4,
    lr_decay_steps=STEPS,
    weight_decay=0,
    batch_size=128,
    learn_every=8,
    mem_size=4 * STEPS,
    replace_target_counter=250,
    eps_dec=8e-4,
    eps_min=0.05,
    device="cpu",
    # Each robot sends one number, and predicts the payload's turn from the numbers that it receives.
    gsp=True,
    gsp_message="drive",
    gsp_hidden_sizes=(64, 64),
    gsp_lr=2e-3,
    gsp_batch_size=64,
    gsp_prediction_scale=1,
)
simulator = make_simulator("builtin", num_robots=4, action_repeat=20)

with (
    cpu_threads(1),
    closing(simulator.open(OpenOptions(worlds=16))) as environment,
    closing(simulator.open(OpenOptions(worlds=20))) as held_out,
):
    actor = Actor(config, environment.spec)
    loop = TrainingLoop(actor, environment)
    evaluator = Evaluator(simulator, held_out)  # One episode in each world, from starts that training never sees.

    history = []
    for steps in range(0, STEPS + 1, STEPS // 2):
        loop.run(steps)
        history.append(metrics := evaluator.score(actor))
        success, r2 = metrics["eval/success_rate"], metrics.get("gsp/r2", 0)
        print(f"step {steps:6,}  return {metrics['eval/return']:6.0f}  success {success:4.0%}  GSP R2 {r2:5.2f}")

    scripted = evaluator.score_baseline("scripted")
    print(f"scripted     return {scripted['eval/return']:6.0f}  success {scripted['eval/success_rate']:4.0%}")

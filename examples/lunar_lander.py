"""Train LunarLander's recipe into a run folder, then use the actor that it saved."""

from pathlib import Path

from gsp_agents import Actor, GymnasiumEnvironment, evaluate
from swarm_app import train

result = train(Path(__file__).parents[1] / "recipes" / "lunar-lander.yaml")
actor = Actor.load(result.folder / "checkpoints" / f"step-{result.metrics[-1]['step']:06d}" / "actor.safetensors")
print(evaluate(actor.team(20), GymnasiumEnvironment("LunarLander-v3", worlds=20), seed=1).metrics)

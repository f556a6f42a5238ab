# The payload moves only if all four robots pull one way, and each is wrong about where the goal lies.
# See docs/swarm/guides/coordination.md.
ground_friction: 50
bearing_bias: 55
force_sensor: true

proximity_penalty: 0
action_repeat: 10

gsp: false
use_lstm: true
gamma: 0.985
gae_lambda: 0.9
entropy_coef: 0.02
batch_size: 1024
num_worlds: 128
num_steps: 7000000

# The payload moves only if all four robots pull one way, and each is wrong about where the goal lies.
# See docs/swarm/guides/coordination.md.
ground_friction: 50
bearing_bias: 55
force_sensor: true

proximity_penalty: 0
action_repeat: 10

# Each robot estimates the goal's true bearing from what it has felt over its last steps, and sends nothing.
gsp_target: bearing
gsp_message: none
gsp_observation: true
recurrent: true
gsp_learning_frequency: 1
# The predictor keeps most of the run. With the default memory, the policy succeeds less often.
mem_size: 2000000

gamma: 0.985
gae_lambda: 0.9
batch_size: 1024
num_worlds: 128
num_steps: 3000000

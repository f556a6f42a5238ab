# One robot of four senses the goal, and it takes three to move the payload. See docs/swarm/guides/coordination.md.
informed_robots: 1
# On a light payload the others need no word of the goal: any wheels that slip give way to the informed robot's pull.
ground_friction: 35

# Each robot tells its two neighbours the goal's direction, if it senses it, and its own last estimate: 4 bytes a step.
gsp_target: goal
gsp_message: goal
neighbors: true
message_bits: 8

# One robot of four senses the goal, and it takes three to move the payload. See docs/swarm/guides/coordination.md.
informed_robots: 1
force_sensor: true
# On a light payload the others need no word of the goal: any wheels that slip give way to the informed robot's pull.
ground_friction: 30

# One robot of four senses the goal, and it cannot move the payload against the others' brakes.
informed_robots: 1
force_sensor: true

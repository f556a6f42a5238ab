"""Tasks from the reasoning-gym package: `reasoning-gym:NAME[/heldout][?OPTION=VALUE&...]`."""

"""Many runs from one config: seeds, a grid of settings, and tests of each trained policy."""

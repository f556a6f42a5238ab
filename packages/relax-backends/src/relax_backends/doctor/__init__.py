"""Tells whether a machine is ready to train, with random weights and no network."""

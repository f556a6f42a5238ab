"""An adapter for each kind of simulator, and the registry that finds one by name."""

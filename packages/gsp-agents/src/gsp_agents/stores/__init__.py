"""Where each kind of learner keeps its experience, and the batches that it gets."""

"""The operations of the fast path: one reference form in plain torch, and tuned forms for CPUs and for GPUs."""

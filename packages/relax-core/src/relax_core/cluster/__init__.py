"""The runtime on Ray Serve and the bus on TransferQueue. `session` and `loop` can be imported without Ray."""

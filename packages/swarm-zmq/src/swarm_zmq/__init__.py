"""ZeroMQ protocols of external robot simulators: RL-CollectiveTransport's ARGoS, and CoppeliaSim."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

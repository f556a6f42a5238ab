"""The classes of GSP-RL 1.2.0, so that a program written for it ports by changing its imports."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

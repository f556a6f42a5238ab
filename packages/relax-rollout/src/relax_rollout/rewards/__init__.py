"""Score samples with a built-in reward, a reward server, a judge, the user's own function or a sum of them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""A batched simulator of robots that carry a payload together.

`__init__.pyi` lists the public names. Each is imported on first use, so the package loads without numba or its extras.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

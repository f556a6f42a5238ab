"""Deep RL learners and Global State Prediction for robot swarms.

`__init__.pyi` lists the public names. Each is imported on first use, so the configs load without torch, and the
package loads without its extras.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

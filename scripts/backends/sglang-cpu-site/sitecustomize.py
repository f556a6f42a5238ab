"""torchvision's operators do not load beside a CPU build of torch, and SGLang uses none of them."""

import sys
from types import ModuleType

sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")

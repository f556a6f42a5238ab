"""The known families and wrappers, by `model_type`."""

from relax_backends.families import deepseek, gemma, gpt_oss, lfm2, llama, qwen
from relax_backends.families.family import Family, Wrapper
from relax_core import InputError

BUILT_IN = [declared for module in (deepseek, gemma, gpt_oss, lfm2, llama, qwen) for declared in module.DECLARED]
FAMILIES: dict[str, Family] = {}
WRAPPERS: dict[str, Wrapper] = {}


def register_family(*declarations: Family | Wrapper) -> None:
    """Put models of these types on the fast path."""
    for declared in declarations:
        if isinstance(declared, Family):
            FAMILIES[declared.model_type] = declared
        elif isinstance(declared, Wrapper):
            WRAPPERS[declared.model_type] = declared
        else:
            raise InputError(f"Register a Family or a Wrapper, not {declared!r}.")


register_family(*BUILT_IN)

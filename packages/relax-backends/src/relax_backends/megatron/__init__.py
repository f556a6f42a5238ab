"""The trainer on Megatron Core. Only `config`, `layout` and `memory` import without it."""

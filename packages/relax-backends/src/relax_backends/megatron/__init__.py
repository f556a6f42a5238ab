"""The trainer on Megatron Core. Only `config`, `families`, `layout` and `memory` import without it."""

"""Import the user's code by name."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from relax_core.errors import InputError, suggest


def import_module(name: str) -> ModuleType:
    """Import `package.module` or `path/to/file.py`, once. The working directory is searched last."""
    try:
        if name.endswith(".py"):
            return _import_file(Path(name).expanduser().resolve())
        _search_last(Path.cwd())
        return importlib.import_module(name)
    except Exception as error:
        raise InputError(f"Cannot import {name}: {type(error).__name__}: {error}") from error


def import_function(path: str) -> Any:
    """The callable named by `package.module.function` or `path/to/file.py:function`."""
    module_name, _, name = path.rpartition(":" if ":" in path else ".")
    if not module_name or path.endswith(".py"):
        raise InputError(f"'{path}' names no function. Write package.module.function or file.py:function.")
    module = import_module(module_name)
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise InputError(f"{module_name} has no function '{name}'. {suggest(name, functions)}")
    return functions[name]


def _import_file(file: Path) -> ModuleType:
    # Named by its whole path, so that a user's math.py or two reward.py files shadow nothing.
    name = f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        _search_last(file.parent)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))

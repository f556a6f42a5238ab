"""Import the user's code by name."""

import hashlib
import importlib
import importlib.util
import os.path
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from relax_core.errors import InputError, suggest


def import_module(name: str) -> ModuleType:
    """Import `package.module`, `folder/package.module` or `path/to/file.py`, once.

    For the first, the working directory is searched last.
    """
    try:
        if name.endswith(".py"):
            return _import_file(Path(name).expanduser().resolve())
        folder, _, dotted = name.rpartition("/")
        if folder:
            _import_from(Path(folder), dotted.partition(".")[0])
        _search_last(Path(folder) if folder else Path.cwd())
        return importlib.import_module(dotted)
    except Exception as error:
        raise InputError(f"Cannot import {name}: {type(error).__name__}: {error}") from error


def import_function(path: str) -> Any:
    """The callable named by `package.module.function` or `path/to/file.py:function`."""
    module_name, name = _split(path)
    if not module_name or path.endswith(".py"):
        raise InputError(f"'{path}' names no function. Write package.module.function or file.py:function.")
    module = import_module(module_name)
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise InputError(f"{module_name} has no function '{name}'. {suggest(name, functions)}")
    return functions[name]


def absolute_module(name: str) -> str:
    """A name for the same module from any working directory. An installed module keeps its own."""
    if name.endswith(".py"):
        return str(Path(os.path.expanduser(name)).absolute())  # noqa: PTH111
    package = name.partition(".")[0]
    if not package.isidentifier() or not (here := PathFinder.find_spec(package, [str(Path.cwd())])):
        return name
    found = importlib.util.find_spec(package)
    return f"{Path.cwd()}/{name}" if found is None or _locations(here)[0] in _locations(found) else name


def absolute_function(path: str) -> str:
    """The same for what `import_function` takes."""
    module_name, _ = _split(path)
    return absolute_module(module_name) + path.removeprefix(module_name) if module_name else path


def _split(path: str) -> tuple[str, str]:
    module_name, _, name = path.rpartition(":" if ":" in Path(path).name else ".")
    return module_name, name


def _locations(spec: ModuleSpec) -> list[Path]:
    return [Path(place).resolve() for place in spec.submodule_search_locations or [spec.origin or ""]]


def _import_from(folder: Path, package: str) -> None:
    """Import a top-level module from this folder, even if one of its name is earlier on the path."""
    if not (spec := PathFinder.find_spec(package, [str(folder)])):
        raise ModuleNotFoundError(f"{folder} has no module {package}")
    loaded = getattr(sys.modules.get(package), "__spec__", None)
    if loaded is None:
        spec.submodule_search_locations = spec.submodule_search_locations and list(spec.submodule_search_locations)
        _execute(spec, folder)
    elif _locations(spec)[0] not in _locations(loaded):
        raise ImportError(f"another {package} is already imported, from {_locations(loaded)[0]}")


def _import_file(file: Path) -> ModuleType:
    # Named by its whole path, so that a user's math.py or two reward.py files shadow nothing.
    name = f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        _execute(spec, file.parent)
    return sys.modules[name]


def _execute(spec: ModuleSpec, folder: Path) -> None:
    _search_last(folder)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        assert spec.loader is not None
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))

"""Imports optional packages."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed: pip install 'covey[{extra}]'."
        ) from error

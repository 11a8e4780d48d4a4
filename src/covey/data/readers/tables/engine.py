"""DuckDB, set to download nothing and to keep its overflow files in a given folder."""

from typing import Any

import duckdb


def connect(folder: str = "") -> Any:
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "memory_limit": "2GB",
        "temp_directory": folder,
    }
    return duckdb.connect(config=config)

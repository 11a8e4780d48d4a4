"""What covey stores: versioned JSON, migrations at opening, and atomic writes. No JAX.

`Format` declares a stored format. `files` writes durably. `records` turns metrics into plain values
and strict JSON, and `fields` does so for dataclasses.
"""

from covey.formats import fields, files, records
from covey.formats.files import PathLike
from covey.formats.versioned import Format, Json

__all__ = ["Format", "Json", "PathLike", "fields", "files", "records"]

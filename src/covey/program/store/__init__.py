"""A run's folder: its settings, checkpoints and metrics."""

from covey.program.store import layout, settings, tensor_file
from covey.program.store.folder import Folder

__all__ = ["Folder", "layout", "settings", "tensor_file"]

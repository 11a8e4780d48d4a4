"""Clients' data: in memory, made on demand, or read from files."""

from covey.data.client_data import ClientData
from covey.data.in_memory import FromTensorSlicesClientData
from covey.data.tables.read import read_table

__all__ = ["ClientData", "FromTensorSlicesClientData", "read_table"]

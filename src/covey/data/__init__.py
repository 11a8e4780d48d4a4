"""Clients' data: in memory, made on demand, read from files, or dealt out from one dataset."""

from covey.data.client_data import ClientData
from covey.data.conversions import as_days, as_decimals
from covey.data.in_memory import FromTensorSlicesClientData
from covey.data.partition import (
    partition_dirichlet,
    partition_iid,
    partition_like,
    partition_shards,
    partition_skewed,
)
from covey.data.readers.hosted import (
    load_celeba,
    load_cifar100,
    load_emnist,
    load_shakespeare,
    load_stackoverflow,
)
from covey.data.readers.images import read_images
from covey.data.readers.leaf import read_leaf
from covey.data.readers.tables.read import read_table
from covey.data.readers.tff_sqlite import read_tff_sqlite
from covey.data.split import split_across_clients, split_within_clients
from covey.data.variables import Variable

__all__ = [
    "ClientData",
    "FromTensorSlicesClientData",
    "Variable",
    "as_days",
    "as_decimals",
    "load_celeba",
    "load_cifar100",
    "load_emnist",
    "load_shakespeare",
    "load_stackoverflow",
    "partition_dirichlet",
    "partition_iid",
    "partition_like",
    "partition_shards",
    "partition_skewed",
    "read_images",
    "read_leaf",
    "read_table",
    "read_tff_sqlite",
    "split_across_clients",
    "split_within_clients",
]

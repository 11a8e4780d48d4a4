"""Clients' data: in memory, made on demand, read from files, or dealt out from one dataset."""

from covey.data.client_data import ClientData
from covey.data.columnwise import with_columns, with_rows, with_rows_by_client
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
from covey.data.readers.tables.addresses import DatabaseTable
from covey.data.readers.tables.codebook import Codebook, Definition
from covey.data.readers.tables.missing import Codes as MissingCodes
from covey.data.readers.tables.read import read_table
from covey.data.readers.tff_sqlite import read_tff_sqlite
from covey.data.skew import skew as label_skew
from covey.data.sources import hashes_of, read_with, rules_of, subset, with_quorum
from covey.data.split import Split, held_out, split_across_clients, split_within_clients
from covey.data.sql.cohorts import check_sql, cohort_from_sql, read_cohorts
from covey.data.variables import Variable

__all__ = [
    "ClientData",
    "Codebook",
    "DatabaseTable",
    "Definition",
    "FromTensorSlicesClientData",
    "MissingCodes",
    "Split",
    "Variable",
    "as_days",
    "as_decimals",
    "check_sql",
    "cohort_from_sql",
    "hashes_of",
    "held_out",
    "label_skew",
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
    "read_cohorts",
    "read_images",
    "read_leaf",
    "read_table",
    "read_tff_sqlite",
    "read_with",
    "rules_of",
    "split_across_clients",
    "split_within_clients",
    "subset",
    "with_columns",
    "with_quorum",
    "with_rows",
    "with_rows_by_client",
]

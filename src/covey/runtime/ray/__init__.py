"""The Ray runtime: the local runtime's shards and merges, with processes in place of threads."""

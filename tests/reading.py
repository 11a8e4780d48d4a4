"""What the tests of the readers share."""


def plain(clients):
    """All the data as lists, with None for NaN."""

    def values(column):
        items = [v.tolist() if hasattr(v, "tolist") else v for v in column.tolist()]
        return [None if item != item else item for item in items]

    return {
        client_id: {name: values(column) for name, column in dataset.columns().items()}
        for client_id, dataset in zip(clients.client_ids, clients.datasets(), strict=True)
    }

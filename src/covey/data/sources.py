"""What clients can say of where they come from, whether they are simulated or real sites."""

from collections.abc import Iterable
from typing import Any

from covey.data import digest
from covey.data.client_data import ClientData
from covey.data.remote import RemoteClients, Rules
from covey.data.split import _Subset


def rules_of(clients: ClientData) -> Rules | None:
    """The rules of the study, if these are its sites. No site is asked."""
    return clients._link.rules if isinstance(clients, RemoteClients) else None


def read_with(clients: ClientData) -> dict[str, Any]:
    """The `client`, `columns`, `missing` and `schema` by which the clients were read, as far as
    they are known. The schema is its content."""
    rules = rules_of(clients)
    return dict(clients._read_with) if rules is None else {"schema": rules.schema}


def hashes_of(clients: ClientData) -> dict[str, str]:
    """Each client's hash of its data. That of a real site has a key, and covers how the data was
    derived."""
    if isinstance(clients, RemoteClients):
        return clients._marks()
    datasets = zip(clients.client_ids, clients.datasets(), strict=True)
    return {name: digest.of_dataset(rows)[:16] for name, rows in datasets}


def subset(clients: ClientData, client_ids: Iterable[str]) -> ClientData:
    """Some of the clients."""
    if isinstance(clients, RemoteClients):
        return clients._only(client_ids)
    return _Subset(clients, client_ids)


def with_quorum(clients: ClientData) -> ClientData:
    """The same clients, for computations that may go on while some sites are absent."""
    return clients._changed(_all_needed=False) if isinstance(clients, RemoteClients) else clients

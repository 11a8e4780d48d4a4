"""The list of a population's client ids: checked once, and searchable."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NoReturn

from covey.core.datasets.cohort import Lasting
from covey.core.errors import InputError, InputTypeError, UnknownKeyError


class ClientIds(list[str], Lasting):
    """Distinct ids, in a list that cannot change and so is never copied."""

    def __init__(self, ids: Iterable[str]) -> None:
        super().__init__(as_ids(ids))
        self.positions = dict(zip(self, range(len(self)), strict=True))
        if not self:
            raise InputError("There are no clients. At least one is needed.")
        if len(self.positions) < len(self):
            twice = Counter(self).most_common(1)[0][0]
            raise InputError(f"The client id {twice!r} occurs more than once. Ids must differ.")

    def __contains__(self, client_id: object) -> bool:
        return isinstance(client_id, str) and client_id in self.positions

    def __reduce__(self) -> tuple[Any, ...]:
        return ClientIds, (list(self),)

    def checked(self, ids: Iterable[str]) -> list[str]:
        """`ids` as a list, all of which must be among these."""
        chosen = as_ids(ids)
        for client_id in chosen:
            if client_id not in self.positions:
                raise UnknownKeyError(
                    f"There is no client {client_id!r}. The ids are in .client_ids."
                )
        return chosen

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputTypeError(
            "client_ids cannot be changed. Work on a copy: list(clients.client_ids)."
        )

    append = clear = extend = insert = pop = remove = reverse = sort = _refuse  # type: ignore[assignment]
    __delitem__ = __iadd__ = __imul__ = __setitem__ = _refuse  # type: ignore[assignment]


def as_ids(ids: Iterable[str]) -> list[str]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InputTypeError(f"Expected a list of client ids but got {ids!r}. Write [{ids!r}].")
    ids = list(ids)
    if set(map(type, ids)) <= {str}:
        return ids
    for client_id in ids:
        if not isinstance(client_id, str):
            raise InputTypeError(
                f"A client id is a str, but got {client_id!r}. Convert it with str()."
            )
    return list(map(str, ids))

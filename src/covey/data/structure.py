"""Checks that all clients' data has one structure."""

from covey.core import structs
from covey.core.datasets.dataset import Dataset
from covey.core.errors import FederatedTypeError
from covey.core.types import Type


def require_type(dataset: Dataset, client_id: str, want: Type, model_id: str, cure: str) -> None:
    """Refuses a dataset whose type is not `want`, which is that of the client `model_id`.

    Fields may come in another order. An empty dataset fits every type.
    """
    if len(dataset) and (problem := _difference(dataset.element_type, want)):
        raise FederatedTypeError(
            f"The data of client {client_id!r} differs from that of client {model_id!r}: "
            f"{problem}. {cure}"
        )


def _difference(got: Type, want: Type) -> str | None:
    found, wanted = (dict(zip(structs.paths(t), t.tensors, strict=True)) for t in (got, want))
    if "" in found.keys() ^ wanted.keys():
        return f"its elements are {got}, not {want}"
    missing = [f"it lacks the field {name!r}" for name in wanted if name not in found]
    extra = [f"it has the extra field {name!r}" for name in found if name not in wanted]
    if missing or extra:
        return " and ".join(missing[:1] + extra[:1])
    for name, leaf in wanted.items():
        if not leaf.is_assignable_from(found[name]):
            subject = f"its field {name!r} is" if name else "its elements are"
            return f"{subject} {found[name]}, not {leaf}"
    return None

"""The numbers that a column of dates, or of 32-bit floats, stands for."""

from typing import Any

import numpy as np

from covey.core.errors import InputError

SECONDS_A_DAY = 86_400

# What a column of dates holds: a day, perhaps a time, and perhaps that time's zone.
ISO_DATE = (
    r"^(?P<local>\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?)\d{0,3}"
    r"(?P<zone>Z|[+-]\d\d(?::?\d\d)?|)$"
)

_AT_ONCE = 1 << 16  # numbers are printed. Each takes some 150 bytes meanwhile.


def as_days(dates: Any) -> np.ndarray:
    """A column of dates as float64 days since 1970, with NaN for "", "NA" and their like.

    A time of day is a fraction of a day, in UTC if it has a zone.

    >>> as_days(["2024-03-02 12:00", ""]) - as_days(["2024-02-27", "2024-02-27"])
    array([4.5, nan])
    """
    microseconds = as_timestamps(dates).cast("int64")
    return microseconds.to_numpy(zero_copy_only=False) / (SECONDS_A_DAY * 1e6)


def as_timestamps(dates: Any) -> Any:
    """The same dates as an Arrow array of timestamps, with nulls."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from covey.data.readers.tables.columns.cells import MISSING

    encoded = pa.array(dates, pa.large_string()).fill_null("").dictionary_encode()
    texts = encoded.dictionary
    parts = pc.extract_regex(texts, ISO_DATE)
    for other in texts.filter(parts.is_null()).to_pylist():
        if other.lower() not in MISSING:
            raise _no_date(other)
    local, zone = parts.flatten()
    has_zone = pc.not_equal(zone, "")
    with_zone = pc.binary_join_element_wise(local, zone, pa.scalar("", pa.large_string()))
    try:
        plain = pc.if_else(has_zone, None, local).cast(pa.timestamp("us"))
        zoned = pc.if_else(has_zone, with_zone, None).cast(pa.timestamp("us", "UTC"))
    except pa.ArrowInvalid as error:
        raise _no_date(str(error).split("'")[1]) from None  # Arrow quotes the value
    return pc.coalesce(plain, zoned.cast(plain.type)).take(encoded.indices)


def as_decimals(numbers: np.ndarray) -> np.ndarray:
    """Numbers as float64. A 32-bit float becomes the decimal that it shows.

    >>> stored = np.float32([5.7])
    >>> stored.tolist(), as_decimals(stored).tolist()
    ([5.699999809265137], [5.7])
    """
    if numbers.dtype != np.float32:
        return numbers.astype(np.float64, copy=False)
    import pyarrow as pa

    flat, found = numbers.ravel(), np.empty(numbers.size)
    for start in range(0, numbers.size, _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        encoded = pa.array(flat[part]).dictionary_encode()  # printing is slow, and values repeat
        decimals = encoded.dictionary.cast(pa.large_string()).cast(pa.float64())
        found[part] = decimals.to_numpy()[encoded.indices.to_numpy()]
    return found.reshape(numbers.shape)


def _no_date(text: str) -> InputError:
    return InputError(
        f"{text!r} is no date like 2024-12-31. Correct it, or name it as a missing value, or give "
        'the column a `format` in a schema, such as "%d/%m/%Y".'
    )

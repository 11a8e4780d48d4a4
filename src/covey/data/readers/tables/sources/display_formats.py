"""SPSS, Stata and SAS store dates and durations as numbers. Only the display format tells."""

import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.data.conversions import SECONDS_A_DAY


class TimeFormat(NamedTuple):
    """The stored numbers count steps of so many `seconds` since the `epoch`, or else Stata's
    `periods` of a year, of which there are so many."""

    kind: Literal["date", "datetime", "duration"]
    seconds: float = 1
    epoch: str = "1960-01-01"
    periods: int = 0


_DAYS = TimeFormat("date", SECONDS_A_DAY)
_SPSS_EPOCH = "1582-10-14"

# The first pattern that fits the whole format decides. Those of SPSS and SAS are without the width.
_STATA = {
    r"%-?t?d.*": _DAYS,
    r"%-?t[cC]([Hh]{2}|[Mm]{2}|[Ss]{2}|\.s+|[AaPp]\.?[Mm]\.?|[:._ ])+": TimeFormat(
        "duration", 1e-3
    ),
    r"%-?t[cC].*": TimeFormat("datetime", 1e-3),
    r"%-?tw.*": TimeFormat("date", periods=52),
    r"%-?tm.*": TimeFormat("date", periods=12),
    r"%-?tq.*": TimeFormat("date", periods=4),
    r"%-?th.*": TimeFormat("date", periods=2),
}
_SPSS = {
    r"[AEJS]?DATE|(Q|MO|WK)YR": TimeFormat("date", epoch=_SPSS_EPOCH),
    r"DATETIME|YMDHMS": TimeFormat("datetime", epoch=_SPSS_EPOCH),
    r"[DM]?TIME": TimeFormat("duration"),
}
_SAS = {
    r"DATETIME|(DATE|MDY)AMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|([BE]|IS)8601(D[NTXZ]|LX)|NLDATM.*"
    r"|...DFDT": TimeFormat("datetime"),
    r"TIME(AMPM)?|TOD|HHMM|HOUR|MMSS|([BE]|IS)8601(T[MXZ]|LZ)|NLTIM.*": TimeFormat("duration"),
    r"DATE|DAY|DOWNAME|JULDAY|JULIAN|MONNAME|MONTH|MONYY|QTRR?|WEEK(DAY|[UVW])|YEAR|YYMON"
    r"|(WEEK|WORD)DAT[EX]|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYWEEK[UVW]"
    r"|([BE]|IS)8601DA|NLDATE.*|...DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)|MINGUO|NENGO|H(EB)?DATE": _DAYS,
}


def time_format(shown: str, suffix: str) -> TimeFormat | None:
    """What the numbers count in a column with this display format, in a file with this suffix."""
    formats = _STATA
    if suffix != ".dta":
        formats = _SAS if suffix in (".sas7bdat", ".xpt") else _SPSS
        shown = shown.upper().rstrip("0123456789.")
    return next((each for pattern, each in formats.items() if re.fullmatch(pattern, shown)), None)


def as_times(numbers: pa.Array, form: TimeFormat) -> pa.Array:
    """Durations as seconds, and dates as ISO 8601 text. A date past the year 9999 is written too:
    it is refused only where it is used."""
    counts = numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if form.kind == "duration":
        return pa.array(np.round(counts * form.seconds, 9), from_pandas=True)
    gaps = np.isnan(counts)
    counts = np.where(gaps, 0, counts)
    if form.periods:
        times = _first_days(counts, form.periods).astype("datetime64[us]")
    else:
        seconds = np.clip(counts * form.seconds, -9e12, 9e12)  # what microseconds can count
        whole = np.floor(seconds)
        times = np.datetime64(form.epoch, "us") + whole.astype("timedelta64[s]")
        times += np.rint((seconds - whole) * 1e3).astype("timedelta64[ms]")
    texts = pa.array(np.datetime_as_string(times), pa.large_string(), mask=gaps)
    needless = r"( 00:00:00)?\.0+$" if form.kind == "date" else r"\.0+$"
    return pc.replace_substring_regex(pc.replace_substring(texts, "T", " "), needless, "")


def _first_days(counts: np.ndarray, periods: int) -> np.ndarray:
    """Stata's weeks start on 1 January, and the last of a year is longer."""
    years, period = np.divmod(np.clip(counts, -5e5, 5e5).astype(np.int64), periods)
    january = np.datetime64("1960") + years
    if periods == 52:
        return january.astype("datetime64[D]") + 7 * period
    return january.astype("datetime64[M]") + period * (12 // periods)

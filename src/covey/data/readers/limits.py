"""The sizes past which the readers refuse a file."""

MAX_ROW_BYTES = 16 * 2**20
MAX_COLUMNS = 20_000
MAX_NESTING = 16  # lists and objects inside one value
MAX_TITLE_ROWS = 100
MAX_JSON_BYTES = 4 * 2**30  # one JSON document, which is parsed whole
MAX_PIXELS = 80_000_000  # in one image

"""Size limits, so that a damaged or malicious file cannot use up all memory."""

MOST_LINE_BYTES = 128 * 2**20
MOST_BLOCK_BYTES = 4 * 2**30
"""Limits anything decoded whole: a row group, a record batch, an array's row, a tar member."""
MOST_SECONDS = 24 * 3600
"""Limits a recording or a film."""
MOST_FRAME_PIXELS = 2**26
MOST_NESTING = 64
MOST_KEYS = 4096
MOST_COLUMNS = 100_000
# Beyond FREE_EXPANSION_BYTES of output, text and archives may expand at most this many times.
MOST_EXPANSION = 500
FREE_EXPANSION_BYTES = 2**30


def require_decodable(size: int, what: str) -> None:
    if size > MOST_BLOCK_BYTES:
        raise ValueError(
            f"{what} holds {size / 2**30:,.1f} GiB, and the limit on what is decoded at once is "
            f"{MOST_BLOCK_BYTES // 2**30} GiB. Write the data in smaller parts"
        )


def require_duration(seconds: float) -> None:
    if seconds > MOST_SECONDS:
        raise ValueError(
            f"it lasts {seconds / 3600:,.1f} hours, and the limit is {MOST_SECONDS // 3600}. "
            "Cut it into shorter files"
        )


def check_expansion(file: object, decoded: int, stored: int) -> None:
    if decoded > max(FREE_EXPANSION_BYTES, MOST_EXPANSION * stored):
        raise ValueError(
            f"{file} expands more than the limit of {MOST_EXPANSION} times. "
            "If that is as it should be, unpack it first"
        )


def require_few_columns(count: int, file: object) -> None:
    if count > MOST_COLUMNS:
        raise ValueError(
            f"{file} has {count:,} columns, and the limit is {MOST_COLUMNS:,}. "
            "Store each row's numbers as one array, in a .npy file or a list column"
        )


def long_line(where: str) -> ValueError:
    return ValueError(
        f"{where} is longer than the limit of {MOST_LINE_BYTES // 2**20} MiB. "
        "Check the format, and that records end in newlines"
    )

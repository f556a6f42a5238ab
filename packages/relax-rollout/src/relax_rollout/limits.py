"""Size limits on what a file, a program or a server may hand over. The docs state each of these."""

MIB = 2**20

MAX_ROW_BYTES = 128 * MIB
"""Rows that carry a program's test cases reach tens of megabytes."""
MAX_JSON_FILE_BYTES = 1024 * MIB
"""A .json file is parsed whole. The other formats are read a row at a time."""
MAX_ROW_NESTING = 64
MAX_PROMPT_CHARACTERS = 8_000_000
"""About two million tokens. A tokenizer needs some hundred bytes of memory for each character."""

MAX_MEDIA_BYTES = 256 * MIB
MAX_IMAGE_PIXELS = 64_000_000
MAX_VIDEO_PIXELS = 512_000_000
MAX_VIDEO_FRAMES = 500_000
MAX_MEDIA_SECONDS = 1800

MAX_REWARD_REPLY_BYTES = 16 * MIB
MAX_AGENT_REQUEST_BYTES = 64 * MIB
MAX_AGENT_OUTPUT_BYTES = 16 * MIB
MAX_SERVER_REPLY_BYTES = 64 * MIB
MAX_SCALING_REQUEST_BYTES = 64 * 1024


def too_large(what: str, limit: int) -> str:
    return f"{what} is larger than the limit of {limit // MIB} MiB"

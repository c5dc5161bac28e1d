"""The names that service.proto fixes in its comments."""

SERVICE = "packcall.v1.PackcallService"
ERROR_TRAILER = "packcall-error-bin"
ROUTE_HEADER = "packcall-route"
DIALLED_HEADER = "packcall-dialled"

FIRST_CHUNK = "first_chunk"
RECEIPT = "receipt"
LOGS = "logs"
REPEATS = "repeats"
CUT_SHORT = "cut_short"
METADATA = "metadata"
LATEST = "latest"
NAMED, TAGS = "named", "tags"
JOBS = "jobs"
COLUMNS = "columns"
STREAMS, REPORTS, READING = "streams", "reports", "reading"
# What each end advertises.
SERVER_FEATURES = (
    JOBS,
    COLUMNS,
    STREAMS,
    REPORTS,
    READING,
    FIRST_CHUNK,
    LOGS,
    NAMED,
    TAGS,
    REPEATS,
    RECEIPT,
    METADATA,
    LATEST,
)
CLIENT_FEATURES = (COLUMNS, FIRST_CHUNK, REPEATS, CUT_SHORT)

# The two kinds of link, as stats and metrics name them.
GRPC, DIRECT = "grpc", "direct"

# Values of `Error.reason`.
BUSY, QUOTA, BEHIND, TOO_LATE, DEADLOCK = "busy", "quota", "behind", "too_late", "deadlock"
# The refusals of a server that is ready, and has too much to do.
OVERLOADED = (BUSY, QUOTA)

MOST_KEY_BYTES = 256

BUILTIN_PREFIX = "packcall."
PUT = "packcall.put"
FETCH = "packcall.fetch"
RELEASE = "packcall.release"
NAMED_PREFIX = "packcall.named."
LOAD_LIBRARY = "packcall.load_library"

SOCKET_PREFIX = "packcall-"
SOCKET_PATTERN = SOCKET_PREFIX + "[0-9a-f]{32}"

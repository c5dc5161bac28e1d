"""The names that service.proto fixes in its comments."""

SERVICE = "packcall.v1.PackcallService"
ERROR_TRAILER = "packcall-error-bin"
ROUTE_HEADER = "packcall-route"

FIRST_CHUNK = "first_chunk"

BUILTIN_PREFIX = "packcall."
PUT = "packcall.put"
FETCH = "packcall.fetch"
LOAD_LIBRARY = "packcall.load_library"

SHARED_SOCKET_PREFIX = "packcall-"

__version__ = "0.1.0"

PROTOCOL_VERSION = 1

# Kept as one literal so that grep finds it in any installed copy or image.
RUNTIME_LINE = "library information : runtime=packcall"

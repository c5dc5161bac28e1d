"""The blobs that named values and jobs are kept in. See docs/store-format.md."""

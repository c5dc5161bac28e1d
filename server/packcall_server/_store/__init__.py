"""What outlives a call and its client: named values, and the blobs that they are kept in. See docs/store-format.md."""

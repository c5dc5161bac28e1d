"""The client's side of named values, as plain calls. docs/named-protocol.md specifies them."""

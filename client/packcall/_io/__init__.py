"""The only place that waits, or touches a socket."""

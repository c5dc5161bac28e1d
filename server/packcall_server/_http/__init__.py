"""HTTP and JSON, and the page. Imported only when `--http` is given, since it needs the extra of that name."""

"""The core, the ways in and the features, put together: as a server, or as a worker process of one."""

"""Messages generated from `protos/packcall/v1`."""

"""Python values, and their translation to and from protobuf trees."""

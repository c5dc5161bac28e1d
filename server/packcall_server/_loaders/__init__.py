"""Turning files and module names into registries."""

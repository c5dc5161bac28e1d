"""Calls that outlive their connection: starting one, and finding it again."""

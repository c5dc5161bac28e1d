"""The process around users' code, made to behave as their own script would."""

"""The Open Inference Protocol's messages as calls and results. Nothing here does I/O."""

"""What the server keeps for its clients: refs, the leases that own them, and the objects behind them."""

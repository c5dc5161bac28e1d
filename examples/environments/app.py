"""A Gymnasium environment as an object. Serve with `packcall serve examples/environments/app.py`."""

import gymnasium

from packcall_server import Registry

app = Registry()
# Whatever `make` returns is an Env, so it stays here and the caller gets a proxy.
app.object(gymnasium.Env, expose=("metadata",))
app.function("cartpole")(lambda: gymnasium.make("CartPole-v1"))

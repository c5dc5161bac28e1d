"""Balance a pole in several forked workers, each with its own environment on the server of app.py."""

import argparse
import multiprocessing

import packcall


def episode(env, seed: int) -> float:
    """Push the cart the way that the pole leans. `env` may be local or remote."""
    observation, _ = env.reset(seed=seed)
    total, is_over = 0.0, False
    while not is_over:
        _, _, angle, _ = observation
        observation, reward, terminated, truncated, _ = env.step(int(angle > 0))
        total, is_over = total + reward, terminated or truncated
    return total


def work(seed: int) -> float:
    with client.call("cartpole") as env:
        return episode(env, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--server", default="127.0.0.1:50051")
    options = parser.parse_args()
    try:
        # The workers inherit this client, which has already been used.
        with packcall.connect(options.server) as client:
            with client.call("cartpole") as env:
                print(f"It runs at {env.metadata['render_fps']} steps a second")
            with multiprocessing.get_context("fork").Pool(options.workers) as pool:
                for seed, total in enumerate(pool.map(work, range(options.workers), chunksize=1)):
                    print(f"seed {seed}: a reward of {total:.0f}")
    except packcall.PackcallError as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None

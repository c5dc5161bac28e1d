"""Print the tokens of the server of app.py as they come, up to the end of the line."""

import argparse
import asyncio

import packcall


async def complete(server: str, prompt: str, seed: int | None) -> None:
    async with packcall.aio.connect(server) as client:
        tokens = await client.call("generate", prompt, max_tokens=10_000, seed=seed)
        print(prompt, end="")
        async for token in tokens:
            print(token, end="", flush=True)
            if token == "\n":
                break  # The generator stops, and its `finally` runs on the server.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The keeper")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--server", default="127.0.0.1:50051")
    options = parser.parse_args()
    try:
        asyncio.run(complete(options.server, options.prompt, options.seed))
    except packcall.PackcallError as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None


if __name__ == "__main__":
    main()

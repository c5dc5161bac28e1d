"""Ask the server of app.py for the sentiment of some texts, and for what some pictures show."""

import argparse

from PIL import Image

import packcall

TEXTS = ["The soup was wonderful.", "We waited an hour, and it came cold.", "I would go again."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="*", help="image files to classify")
    parser.add_argument("--text", action="append", help="a text to judge; may be repeated (default: three samples)")
    parser.add_argument("--server", default="127.0.0.1:50051")
    options = parser.parse_args()
    texts = options.text or TEXTS

    with packcall.connect(options.server) as client:
        # One call for each text, as separate callers would make. The server joins them.
        futures = [client.function("sentiment").submit([text]) for text in texts]
        for text, future in zip(texts, futures, strict=True):
            [verdict] = future.result()
            print(f"{verdict['label']} {verdict['score']:.3f}  {text}")
        for path in options.pictures:
            [best] = client.call("classify", Image.open(path), top_k=1)
            print(f"{best['label']} {best['score']:.3f}  {path}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, packcall.PackcallError) as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None

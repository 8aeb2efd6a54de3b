"""Sends one long prompt twice to the server that examples/server.sh started.

python examples/client.py [URL]
"""

import argparse
import time

from openai import OpenAI

LOG = "".join(f"Day {day}: the ship sailed {day * 37 % 100} miles.\n" for day in range(1, 51))
PROMPT = f"{LOG}Question: how far did it sail on day 3?\nAnswer:"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    client = OpenAI(base_url=f"{parser.parse_args().url}/v1", api_key="none")
    model = client.models.list().data[0].id
    for turn in ("first", "second"):
        started = time.perf_counter()
        reply = client.completions.create(model=model, prompt=PROMPT, temperature=0, max_tokens=8)
        details = reply.usage.prompt_tokens_details
        cached = details.cached_tokens if details else 0
        print(
            f"{turn}: {cached} of {reply.usage.prompt_tokens} tokens cached, "
            f"{time.perf_counter() - started:.2f} s, answer {reply.choices[0].text!r}"
        )


if __name__ == "__main__":
    main()

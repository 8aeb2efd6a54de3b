"""Offline inference: vLLM reads a long prompt once, and kvhal restores it the second time.

    python examples/offline.py --model MODEL [any other flag of vLLM's engine]

With KVHAL_DISK_PATH set, the next run hits from its first request.
"""

import time

from vllm import LLM, EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

LOG = "".join(f"Day {day}: the ship sailed {day * 37 % 100} miles.\n" for day in range(1, 51))
PROMPT = f"{LOG}Question: how far did it sail on day 3?\nAnswer:"


def main() -> None:
    options = vars(EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__)).parse_args())
    options["kv_transfer_config"] = KVTransferConfig(
        kv_connector="KVHalConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"memory_size": "1GiB"},
    )
    # Only so that the hit is kvhal's. In real use leave it on: kvhal serves what no longer fits the device.
    options["enable_prefix_caching"] = False
    llm = LLM(**options)
    for turn in ("first", "second"):
        started = time.perf_counter()
        [output] = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
        print(
            f"{turn}: {output.num_cached_tokens} of {len(output.prompt_token_ids)} tokens cached, "
            f"{time.perf_counter() - started:.2f} s, answer {output.outputs[0].text!r}"
        )


if __name__ == "__main__":
    main()

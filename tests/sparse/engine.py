"""Real engines that decode batches, and a watch on the codes inside their workers."""

import sys
from typing import NamedTuple

import torch

from tests.connectors.vllm.server import connector
from tests.connectors.vllm_models.engine import Engine, Stepper
from tests.connectors.vllm_models.inside_vllm import Probe

BUDGET = 256


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


class Watch(Probe):
    def watch_codes(self):
        """From now on every choice must equal that of a selector with no memory."""
        from kvhal.sparse.selection import Selector

        impl = next(iter(self._impls()))
        selector, self.choices, now = impl.selector, 0, {}
        begin, select = selector.begin, selector.select
        blocks = len(selector._encoded) - 1

        def begin_both(tables, lengths):
            now["selector"] = Selector(selector.policy, list(selector.roles), blocks, selector.kernel)
            now["step"] = now["selector"].begin(tables, lengths)
            return begin(tables, lengths)

        def select_both(step, layer, *rest):
            chosen = select(step, layer, *rest)
            assert torch.equal(chosen, now["selector"].select(now["step"], layer, *rest)), "stale codes"
            self.choices += len(chosen)
            return chosen

        selector.begin, selector.select = begin_both, select_both

    def count_choices(self):
        return self.choices

    def describe_attention(self):
        loaded = [name for name in sys.modules if name.startswith("kvhal.") and "sparse" in name]
        return {type(impl).__module__ for impl in self._impls()}, loaded

    def _impls(self):
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        return (layer.impl for layer in layers if hasattr(layer, "impl"))


class Batcher(Stepper):
    def generate(self, prompts, max_tokens):
        """The answers, the tokens that each prompt hit, and the number of preemptions."""
        from vllm import SamplingParams

        wishes = SamplingParams(
            temperature=0, max_tokens=max_tokens, logprobs=0, ignore_eos=True, detokenize=False
        )
        names, done = [str(next(self._numbers)) for _ in prompts], {}
        for name, prompt in zip(names, prompts, strict=True):
            self._engine.add_request(name, {"prompt_token_ids": prompt}, wishes)
        requests = list(self._scheduler.requests.values())
        while self._engine.has_unfinished_requests():
            done |= {output.request_id: output for output in self._engine.step() if output.finished}
        answers = [
            Answer(
                list(one.token_ids), [s[t].logprob for s, t in zip(one.logprobs, one.token_ids, strict=True)]
            )
            for one in (done[name].outputs[0] for name in names)
        ]
        hits = [done[name].num_cached_tokens for name in names]
        return answers, hits, sum(request.num_preemptions for request in requests)

    def ask(self, method):
        return self.ask_ranks(method)[0]

    def ask_ranks(self, method):
        return self._engine.collective_rpc(method)


def start(folder, model, settings, transfer=None, **arguments):
    arguments = {"max_num_seqs": 4, "worker_extension_cls": "tests.sparse.engine.Watch", **arguments}
    return Engine(folder, model, transfer or connector(**settings), kind=Batcher, **arguments)

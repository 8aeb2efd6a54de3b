"""Two real vLLM engines that have nothing in common but a cache."""

import contextlib

from tests.connectors.vllm.server import connector, eventually
from tests.connectors.vllm_models.engine import Engine, new_prompt

HIT = 768


@contextlib.contextmanager
def pair(folder, model, roles=("kv_both", "kv_both"), **settings):
    """The two start side by side."""
    engines = []
    for name, role in zip("ab", roles, strict=True):
        (folder / name).mkdir()
        engines.append(Engine(folder / name, model, connector(role, **settings)))
    with engines[0] as first, engines[1] as second:
        try:
            yield first, second
        except BaseException:
            print(first.log()[-4000:], second.log()[-4000:], sep="\n-----\n")
            raise


def stored_by(engine):
    """A new prompt that the engine has stored in every tier, and vLLM's own hit on it."""
    prompt = new_prompt(HIT + 9)
    cold = engine.run(prompt, max_tokens=1)
    assert (cold.cached_tokens, cold.counts["stored_tokens"]) == (0, HIT)
    own = engine.run(prompt, max_tokens=16)
    assert (own.cached_tokens, own.restored) == (HIT, {})
    assert engine.flush()
    return prompt, own


def require_hit(engine, prompt, own, tier):
    engine.wipe_device()
    run = engine.run(prompt, max_tokens=16)
    assert (run.cached_tokens, run.restored) == (HIT, {tier: HIT})
    assert (run.kv, run.answer) == (own.kv, own.answer)


def require_cold_answer(engine, reference):
    """With the cache gone, the engine answers as another does from cold."""
    prompt = new_prompt(HIT + 9)
    runs = [one.run(prompt) for one in (engine, reference)]
    assert [run.cached_tokens for run in runs] == [0, 0]
    assert runs[0].answer == runs[1].answer


def await_sharing(first, second, tier):
    """Serves new prompts until one that the first stored is restored by the second."""

    def shared():
        prompt = new_prompt(HIT + 9)
        first.run(prompt, max_tokens=1)
        first.flush()
        return second.run(prompt, max_tokens=1).restored == {tier: HIT}

    eventually(shared, f"a hit from {tier}")

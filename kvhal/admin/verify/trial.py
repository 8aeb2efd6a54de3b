"""Sends a server a prompt that it has never seen, then sends it again where only kvhal can have it."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvhal.admin.verify import verdicts
from kvhal.admin.verify.answers import compare
from kvhal.admin.verify.client import Client, Completion
from kvhal.admin.verify.figures import Figures, Span
from kvhal.admin.verify.verdicts import Check, Outcome, Reason, failed, not_tested, passed
from kvhal.errors import SetupError

_USUAL_TOKENS = 2048
_USUAL_CHUNK_TOKENS = 256
_NEW_TOKENS = 16
_TAIL_TOKENS = 8  # Under any block, so that vLLM's own hit ends where kvhal's does.
_TOKEN_IDS = range(300, 1000)  # In every vocabulary, and past most special tokens.
_NOISE = random.SystemRandom()
_PATIENCE_S = 15.0  # Longer than the default `timeout`, so that a tier that hangs is counted by then.
_UNSEEN_WRITES_S = 1.0
_POLL_S = 0.1

_NO_METRICS = "kvhal's figures are not on /metrics (is it hidden by a proxy, or by --disable-log-stats?)"
_NO_WAY_PAST = (
    "vLLM's own prefix cache would answer; give a second server's URL, or --reset to let this command empty "
    "that cache (the server then needs VLLM_SERVER_DEV_MODE=1)"
)


@dataclass
class Report:
    model: str
    prompt_tokens: int = 0
    chunk_tokens: int | None = None
    namespace: str | None = None
    checks: dict[str, Check] = field(
        default_factory=lambda: dict.fromkeys(
            ("stored", "tiers", "hit", "answer"), not_tested("an earlier check failed")
        )
    )
    restored_tokens: dict[str, int] | None = None
    """Restored tokens by tier; None unless they are surely this prompt's."""
    cold_seconds: float | None = None
    hit_seconds: float | None = None
    """Both times are to the first token."""
    busy: bool = False


@dataclass
class Trial:
    writer: Client
    reader: Client
    """The client that asks again: `writer` itself, or a second server's."""
    tokens: int | None
    may_reset: bool
    pause_s: float
    say: Callable[[str], None]
    own_hit: Completion | None = None
    """The answer from vLLM's own prefix cache, if the run got one."""

    def run(self) -> Report:
        report = Report(self.writer.model)
        self.say("Reading the metrics")
        # The writer last, so that nothing comes between its figures and the prompt.
        starts = {client: _first_figures(client) for client in dict.fromkeys([self.reader, self.writer])}
        for client, figures in starts.items():
            if figures is not None and not figures.has_kvhal:
                report.checks["stored" if client is self.writer else "hit"] = failed(
                    Reason.NO_KVHAL,
                    f"{client.url} runs without kvhal; name KVHalConnector in --kv-transfer-config",
                )
                return report
        start = starts[self.writer]
        if start is not None and start.values["chunk_tokens"] > 0:
            report.chunk_tokens, report.namespace = start.values["chunk_tokens"], start.namespace
        chunk_tokens = report.chunk_tokens or _USUAL_CHUNK_TOKENS
        report.prompt_tokens = self._length(chunk_tokens)
        if report.chunk_tokens and report.prompt_tokens <= chunk_tokens:
            report.checks["stored"] = failed(
                Reason.UNDER_ONE_CHUNK,
                f"a prompt of {report.prompt_tokens} tokens cannot hit, as that takes more than one chunk of "
                f"{chunk_tokens}; send longer prompts, or lower chunk_tokens",
            )
        else:
            self._store_and_replay(report, start, (report.prompt_tokens - 1) // chunk_tokens * chunk_tokens)
        return report

    def _store_and_replay(self, report: Report, start: Figures | None, hit_tokens: int) -> None:
        checks, prompt = report.checks, _fresh_prompt(report.prompt_tokens)
        self.say(f"Sending a new prompt of {len(prompt)} tokens")
        references = {"the cold run": (cold := self.writer.complete(prompt, _NEW_TOKENS))}
        report.cold_seconds = cold.first_token_s
        self.say("Waiting for it to be stored")
        store = self._await_store(start, hit_tokens)
        checks["stored"] = verdicts.judge_store(store, hit_tokens) if store else not_tested(_NO_METRICS)
        checks["tiers"] = verdicts.judge_tiers(store, None) if store else not_tested(_NO_METRICS)
        report.busy = bool(store and store.busy)
        if checks["stored"].outcome is Outcome.FAILED:
            return
        in_the_way = self.reader is self.writer and (start is None or start.prefix_caching)
        if in_the_way and not self.may_reset:
            checks["hit"], checks["answer"] = not_tested(_NO_WAY_PAST), not_tested("it takes a hit")
            return
        if store and store.after.prefix_caching and (own_hit := self._own_hit(prompt, store.after)):
            references["vLLM's own hit"] = self.own_hit = own_hit
        if self.pause_s:
            self.say(f"Pausing for {self.pause_s:g} s")
            time.sleep(self.pause_s)
        if in_the_way and not self._reset():
            checks["hit"] = not_tested("vLLM refuses a reset while requests run; try again when it is idle")
            checks["answer"] = not_tested("it takes a hit")
            return
        self.say("Sending it again")
        before = _current_figures(self.reader)
        warm = self.reader.complete(prompt, _NEW_TOKENS)
        replay = _span(before, _current_figures(self.reader))
        if store and replay:
            loaded = self._judge_replay(report, store, replay, hit_tokens, warm)
        else:
            checks["hit"] = verdicts.judge_hit_unmetered(warm.cached_tokens)
            loaded = bool(warm.cached_tokens)
        checks["answer"] = _judge_answer(references, warm, loaded)

    def _judge_replay(
        self, report: Report, store: Span, replay: Span, hit_tokens: int, warm: Completion
    ) -> bool:
        """Returns whether the answer is known to rest on something that kvhal loaded."""
        checks, elsewhere = report.checks, self.reader is not self.writer
        checks["tiers"] = verdicts.judge_tiers(store, replay)
        checks["hit"] = verdicts.judge_hit(store, replay, hit_tokens, warm.cached_tokens, elsewhere=elsewhere)
        report.busy |= replay.busy
        if not replay.busy:
            report.restored_tokens = replay.rises("restored_tokens")
        if checks["hit"].outcome is Outcome.PASSED:
            checks["stored"], report.hit_seconds = passed(f"{hit_tokens} tokens"), warm.first_token_s
            return True
        if replay.busy and checks["hit"].outcome is Outcome.NOT_TESTED:
            return bool(warm.cached_tokens)
        return bool(report.restored_tokens)

    def _length(self, chunk_tokens: int) -> int:
        limits = [client.longest_tokens for client in (self.writer, self.reader) if client.longest_tokens]
        room = min(limits, default=1 << 30) - _NEW_TOKENS
        if (self.tokens or 1) > room:
            raise SetupError(f"the model has room for a prompt of {max(room, 0)} tokens; lower --tokens")
        chunks = min(max(_USUAL_TOKENS // chunk_tokens, 1), (room - _TAIL_TOKENS) // chunk_tokens)
        return self.tokens or (chunks * chunk_tokens + _TAIL_TOKENS if chunks > 0 else room)

    def _await_store(self, start: Figures | None, tokens: int) -> Span | None:
        for _ in _polls():
            if (span := _span(start, _current_figures(self.writer))) is None:
                break
            ended = span.rise("stored_tokens") + sum(span.rises("dropped_tokens").values()) >= tokens
            # A record is leased until every lower tier has it.
            if span.after.role == "kv_consumer" or (ended and not span.after.values["pool_leased_bytes"]):
                break
        # A sidecar's writes to lower tiers do not show in vLLM's metrics.
        if self.reader is not self.writer and (span is None or "sidecar" in span.after.tiers):
            time.sleep(_UNSEEN_WRITES_S)
        return span

    def _own_hit(self, prompt: list[int], before: Figures) -> Completion | None:
        """A restore should equal this bit for bit. It is no reference if kvhal may have served it."""
        self.say("Sending it again, for vLLM's own prefix cache to answer")
        completion = self.writer.complete(prompt, _NEW_TOKENS)
        span = _span(before, _current_figures(self.writer))
        return completion if span and not span.rises("restored_tokens") else None

    def _reset(self) -> bool:
        self.say("Emptying vLLM's own prefix cache")
        return any(self.writer.reset_prefix_cache() for _ in _polls())


def _judge_answer(references: dict[str, Completion], warm: Completion, loaded: bool) -> Check:
    if not loaded:
        return not_tested("it takes a hit")
    best, name = min((compare(reference.steps, warm.steps), name) for name, reference in references.items())
    if best.wrong:
        return failed(
            Reason.WRONG_ANSWER,
            f"against {name}, {best.detail}. If that repeats, stop using the cache and report it",
        )
    return passed(f"against {name}: {best.detail}")


def _fresh_prompt(tokens: int) -> list[int]:
    """The prompt's end repeats a passage from its middle, so a trained model answers from restored KV."""
    prompt = _NOISE.choices(_TOKEN_IDS, k=tokens)
    if tokens > 4 * _TAIL_TOKENS:
        prompt[-_TAIL_TOKENS:] = prompt[tokens // 2 :][:_TAIL_TOKENS]
    return prompt


def _current_figures(client: Client) -> Figures | None:
    """Figures travel only with engine steps, so make it take one."""
    client.complete(_fresh_prompt(4), 1)
    return client.figures()


def _first_figures(client: Client) -> Figures | None:
    """A new engine learns its namespace in its first steps."""
    figures = client.figures()
    for _ in range(5):
        figures = _current_figures(client)
        if figures is None or figures.namespace or not figures.has_kvhal:
            break
    return figures


def _span(before: Figures | None, after: Figures | None) -> Span | None:
    return Span(before, after) if before and after and after.namespace else None


def _polls() -> Iterator[None]:
    deadline, wait_s = time.monotonic() + _PATIENCE_S, _POLL_S
    yield
    while time.monotonic() < deadline:
        time.sleep(wait_s)
        wait_s = min(2 * wait_s, 1)
        yield

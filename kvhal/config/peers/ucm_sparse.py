"""UCM's hash attention: its section of the file, or its two variables."""

import os

from kvhal.config import values
from kvhal.config.peers.section import Section, is_on
from kvhal.config.sparse import Sparse, read_budget
from kvhal.config.wording import named

KEY, METHOD = "ucm_sparse_config", "GSAOnDevice"
_SWITCH, _HASH_SWITCH = "ENABLE_SPARSE", "VLLM_HASH_ATTENTION"


def translate(keys: Section) -> None:
    translation = keys.translation
    switch, hash_switch = (os.environ.get(name, "").strip() for name in (_SWITCH, _HASH_SWITCH))
    if "sparse" in translation.own:
        keys.pass_over(KEY, f"sparse in {translation.own['sparse'][1]} wins")
    elif switch and not is_on(switch):
        keys.pass_over(KEY, f"the variable {_SWITCH} is off")
    elif (section := keys.take(KEY, _hash_section)) is not None:
        own = Section(translation).add(section, keys.origin(KEY), f"{METHOD}.")
        budget = own.take("vllm_hash_attention_topk", read_budget)
        translation.settings["sparse"] = budget or Sparse(), keys.origin(KEY)
    elif all(word.lower() in ("1", "true", "yes", "on") for word in (switch, hash_switch)):
        translation.settings["sparse"] = Sparse(), f"the variables {_SWITCH} and {_HASH_SWITCH}"


def _hash_section(value: object) -> dict[str, object] | None:
    methods = values.mapping(value)
    if others := [named(method) for method in methods if method != METHOD]:
        raise ValueError(
            f"{', '.join(others)} is refused; remove it to serve with full attention and keep the cache, or "
            f"give {METHOD}, which is kvhal's one sparse method"
        )
    return values.mapping(methods[METHOD] or {}) if methods else None

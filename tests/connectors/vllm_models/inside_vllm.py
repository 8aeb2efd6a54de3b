"""The tests' own parts in vLLM's workers. They share no code with kvhal."""

import hashlib
from dataclasses import dataclass

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


class Probe:
    """A worker extension. It reaches KV memory through the model's layers."""

    def scribble_over_kv(self):
        for _, _, tensors in self._kv_layers():
            for tensor in tensors:
                tensor.untyped_storage().fill_(0x3F)  # Finite in every float type.

    def digest_kv(self, tables):
        blocks, digests = self.model_runner.kv_cache_config.num_blocks, {}
        for group, layer, tensors in self._kv_layers():
            for position, block in enumerate(tables[group]):
                if block:
                    parts = (tensor.unflatten(0, (blocks, -1))[block].contiguous() for tensor in tensors)
                    data = b"".join(part.view(torch.uint8).numpy().tobytes() for part in parts)
                    digests[self.rank, layer, position] = hashlib.sha256(data).hexdigest()[:16]
        return digests

    def flush_kvhal(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return own_connector(get_kv_transfer_group())._worker.cache.flush()

    def _kv_layers(self):
        layers = self.vllm_config.compilation_config.static_forward_context
        for group, members in enumerate(self.model_runner.kv_cache_config.kv_cache_groups):
            for name in members.layer_names:
                cache = layers[name].kv_cache
                yield group, name, [cache] if isinstance(cache, torch.Tensor) else list(cache)


def own_connector(connector):
    return getattr(connector, "_connectors", [connector])[-1]


@dataclass
class Copies(KVConnectorMetadata):
    save: list[int] | None = None
    load: list[int] | None = None


class PlainCopyConnector(KVConnectorBase_V1):
    """Stands in for vLLM's own prefix cache, which the CPU backend turns off for MLA.

    It keeps one prefix. A request says `{"save": tokens}` or `{"load": tokens}` in its transfer parameters.
    """

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return (request.kv_transfer_params or {}).get("load", 0), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pass

    def build_connector_meta(self, scheduler_output):
        block_tokens = self._vllm_config.cache_config.block_size
        for new in scheduler_output.scheduled_new_reqs:
            wishes = (new.sampling_params.extra_args or {}).get("kv_transfer_params", {})
            return Copies(
                **{verb: new.block_ids[0][: tokens // block_tokens] for verb, tokens in wishes.items()}
            )
        return Copies()

    def register_kv_caches(self, kv_caches):
        self.layers = list(kv_caches.values())

    def start_load_kv(self, forward_context, **kwargs):
        if blocks := self._connector_metadata.load:
            for layer, kept in zip(self.layers, self.kept, strict=True):
                layer[blocks] = kept

    def wait_for_save(self):
        if blocks := self._connector_metadata.save:
            self.kept = [layer[blocks] for layer in self.layers]

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

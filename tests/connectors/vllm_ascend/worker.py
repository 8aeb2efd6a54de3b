"""vLLM-Ascend's own worker and model runner, with a stand-in for the forward pass alone."""

import copy

import torch
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm_ascend.distributed.parallel_state import init_ascend_model_parallel
from vllm_ascend.worker.worker import NPUWorker


class Worker(NPUWorker):
    forward = None
    """Is given each step that has tokens, and returns those that it samples for each request."""

    def _init_device(self):
        init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        init_ascend_model_parallel(self.parallel_config)
        return torch.device("cpu")

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self):
        from vllm.v1.worker.worker_base import CompilationTimes

        return CompilationTimes(0.0, 0.0)

    def execute_model(self, step):
        """A step with no tokens, in which a load begins or ends, takes the runner's own path."""
        if not step.total_num_scheduled_tokens:
            return self.model_runner.execute_model(step, None)
        output = copy.copy(EMPTY_MODEL_RUNNER_OUTPUT)
        output.req_ids = list(step.num_scheduled_tokens)
        if hasattr(output, "req_id_to_index"):
            output.req_id_to_index = {name: index for index, name in enumerate(output.req_ids)}
        runner = self.model_runner
        with set_forward_context(None, self.vllm_config):
            if hooks := getattr(runner, "kv_connector", None):
                hooks.pre_forward(step)
                output.sampled_token_ids = self.forward(step)
                hooks.finish_forward()
                output.kv_connector_output = hooks.post_forward(step.finished_req_ids)
            else:
                with runner.maybe_get_kv_connector_output(step) as output.kv_connector_output:
                    output.sampled_token_ids = self.forward(step)
        return output

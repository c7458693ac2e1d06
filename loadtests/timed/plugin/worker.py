"""Takes the place of vLLM's GPU worker. A step is launched at once, and its output waits."""

import json
import time
from math import log
from pathlib import Path
from random import expovariate

import numpy
import torch
from vllm import distributed
from vllm.distributed import kv_transfer
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, ManagerConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import get_kv_connector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from loadtests.timed.plugin import memory
from loadtests.timed.plugin.text import Sequence, Writer
from loadtests.timed.settings import BYTES_A_TOKEN, Settings
from loadtests.timed.step_times import step_times

# A step can be in flight, with its drafts, past a sequence's last token.
_SPARE_TOKENS = 64


class NoAttention(AttentionBackend):
    get_name = staticmethod(lambda: "TIMED")
    get_impl_cls = get_builder_cls = staticmethod(lambda: None)


class Pending(AsyncModelRunnerOutput):
    def __init__(self, output, record, late, take_transfers, log):
        self._output, self._record, self._late = output, record, late
        self._take_transfers, self._log = take_transfers, log

    def get_output(self):
        _sleep_until(self._record["end"] + self._late)
        if self._take_transfers:
            self._take_transfers(self._output)
        self._log(self._record | {"seen": time.monotonic()})
        return self._output

    def get_kv_connector_output(self):
        return self._output.kv_connector_output


class TimedWorker(WorkerBase):
    def init_device(self):
        self._settings, self.device = Settings.from_environment(), torch.device("cpu")
        # Through a file, since torch's TCP store would listen on every interface.
        store = f"file://{self._settings.folder}/store"
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)

    def load_model(self, **_):
        self._times, self._sequences = step_times(self._settings), {}
        self._free_at, self._last_names = 0.0, set()
        self._file = Path(self._settings.folder, "steps.jsonl").open("a", buffering=1)  # noqa: SIM115

    def get_kv_cache_layer_configs(self):
        # One layer, with a key and a value of four bytes each.
        size = self.cache_config.block_size
        spec = AttentionSpec(size, num_kv_heads=1, head_size=1, dtype=torch.float32)
        manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        return {"model.layers.0.attn": KVCacheLayerConfig(manager, spec)}

    def determine_available_memory(self):
        return self._settings.profile.kv_tokens * BYTES_A_TOKEN

    def initialize_from_config(self, config):
        self.cache_config.hash_block_size = config.hash_block_size
        self.cache_config.cache_hit_alignment_tokens = config.cache_hit_alignment_tokens
        kv_transfer.ensure_kv_transfer_initialized(self.vllm_config, config)
        kv = memory.create(self._settings.folder, config.kv_cache_tensors[0].size)
        layout, tensor = self.cache_config.get_resolved_kv_cache_layout(), torch.from_numpy(kv)
        caches = allocate_kv_cache(config, self.device, layout, allocate=lambda _: tensor)
        self._connector = get_kv_connector(self.vllm_config, config, caches, None)
        self._writer = Writer(
            kv.view(numpy.uint64).reshape(-1, self.cache_config.block_size),
            self.model_config.hf_config.answer_token_ids,
            self.model_config.max_model_len + _SPARE_TOKENS,
            self._settings.profile.draft_acceptance,
        )

    def get_kv_connector_handshake_metadata(self):
        if not kv_transfer.has_kv_transfer_group():
            return None
        metadata = kv_transfer.get_kv_transfer_group().get_handshake_metadata()
        return metadata and {(0, 0): metadata}

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("generate",)

    def synchronize_device(self):
        _sleep_until(self._free_at)

    def reset_encoder_cache(self):
        pass

    def take_draft_token_ids(self):
        return None

    def shutdown(self):
        kv_transfer.ensure_kv_transfer_shutdown()

    def execute_model(self, step):
        launched = time.monotonic()
        self._connector.handle_preemptions(step)
        if not step.total_num_scheduled_tokens:
            if events := self._follow(step):
                self._log({"launched": launched} | events)
            return self._connector.no_forward(step)
        self._connector.pre_forward(step)
        record = {"launched": launched} | self._follow(step)
        output, prefills, contexts, drafts = self._forward(step, record)
        self._connector.finish_forward()
        seconds = self._times.seconds(list(prefills.values()), contexts, drafts)
        record |= self._book(launched, seconds, set(output.req_ids))
        record |= {"prefills": prefills, "decodes": len(contexts), "context": sum(contexts)}
        self._launched = output, record, step.finished_req_ids
        return None

    def sample_tokens(self, grammar):
        output, record, finished = self._launched
        late = self._settings.jitter * expovariate(log(100))
        pending = Pending(output, record, late, self._connector.transfer_results_taker(), self._log)
        output.kv_connector_output = self._connector.post_forward(finished)
        return pending

    def _follow(self, step):
        """Brings the sequences up to date with the scheduler, and returns what is worth logging."""
        preempted = step.preempted_req_ids or set()
        for name in step.finished_req_ids | preempted:
            self._sequences.pop(name, None)
        for new in step.scheduled_new_reqs:
            tokens, blocks = list(new.prefill_token_ids), list(new.block_ids[0])
            sequence = Sequence(tokens, new.prompt_len, blocks, new.sampling_params)
            sequence.computed, self._sequences[new.req_id] = new.num_computed_tokens, sequence
        running = step.scheduled_cached_reqs
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            if blocks:
                self._sequences[name].blocks += blocks[0]
        events = {
            "new": {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs},
            "imports": list(getattr(step.kv_connector_metadata, "reqs_to_recv", ())),
            "preempted": list(preempted),
        }
        return {name: value for name, value in events.items() if value}

    def _forward(self, step, record):
        prefills, contexts, sampled, drafts = {}, [], [], 0
        for name, count in step.num_scheduled_tokens.items():
            sequence = self._sequences[name]
            # Only now, since it may have hit blocks that an earlier sequence writes in this step.
            if name in record.get("new", ()) and not self._writer.admit(sequence):
                record.setdefault("wrong_kv", []).append(name)
            drafted = len(step.scheduled_spec_decode_tokens.get(name, ()))
            if count - drafted > 1:
                prefills[name] = count, sequence.computed
            else:
                contexts.append(sequence.computed)
            drafts += drafted
            sampled.append(self._writer.forward(sequence, count - drafted, drafted))
        output = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled)
        if any(self._sequences[name].params.logprobs is not None for name in output.req_ids):
            output.logprobs = _flat_logprobs(sampled, self.model_config.max_logprobs + 1)
        return output, prefills, contexts, drafts

    def _book(self, launched, seconds, names):
        """A GPU works on by itself, so a host that is late by less than a step costs nothing.

        It has waited for its host if it was idle between two steps of one sequence.
        """
        start = max(launched, self._free_at)
        lag = start - self._free_at if names & self._last_names else 0.0
        self._free_at, self._last_names = start + seconds * self._settings.dilation, names
        return {"start": start, "end": self._free_at, "lag": lag}

    def _log(self, record):
        self._file.write(json.dumps(record) + "\n")


def _flat_logprobs(sampled, width):
    """The gateway's probes ask for logprobs, and it cuts no answer until they are answered."""
    ids = numpy.array([[token] * width for tokens in sampled for token in tokens], numpy.int32)
    ids, starts = ids.reshape(-1, width), numpy.cumsum([0, *map(len, sampled)]).tolist()
    # The Rust front end dies of any other type.
    logprobs = numpy.full(ids.shape, -1.0, numpy.float32)
    return LogprobsLists(ids, logprobs, numpy.ones(len(ids), numpy.int32), starts)


def _sleep_until(moment):
    time.sleep(max(moment - time.monotonic(), 0))

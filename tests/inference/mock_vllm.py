"""A stand-in for `vllm serve` over stock transformers, with the traps of vLLM 0.36 that matter to a trainer.

Its prefix cache outlives new weights, its log-probs ignore the temperature by default, and it cuts max_tokens in
silence. test_vllm.py runs the same tests on it and on the real server.
"""

import argparse
import copy
import json
import os
import sys
import threading
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file

from rlhf.models.network import Backbone
from tests.inference.servers import JsonServer

BLOCK = 32  # tokens, of the prefix cache


def parse(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    for flag in ("host", "dtype", "generation-config", "load-format", "weight-transfer-config"):
        parser.add_argument(f"--{flag}")
    for flag in ("enable-lora", "disable-uvicorn-access-log"):
        parser.add_argument(f"--{flag}", action="store_true")
    for flag, default in {"port": 0, "max-lora-rank": 16, "max-loras": 1}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--max-model-len", default="auto")
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    return parser.parse_args(arguments)


class MockVllm(JsonServer):
    def __init__(self, arguments, variables):
        self.flags = parse(arguments)
        self.variables = variables
        self.model = tf.AutoModelForCausalLM.from_pretrained(self.flags.model, dtype=torch.float32).eval()
        self.tokenizer = tf.AutoTokenizer.from_pretrained(self.flags.model)
        self.max_tokens = int(self.flags.max_model_len.replace("auto", str(self.model.config.max_position_embeddings)))
        self.cache_name = Backbone(self.model).cache_name
        self.label = "default"
        self.adapters = {}  # each one's path, scale and tensors, by name
        self.prefix_cache = {}
        self.cache_resets = 0
        self.tokens = 0
        self.is_paused = False
        self.model_lock = threading.Condition()
        self.receive = None  # a test's stand-in for the far end of a NCCL broadcast
        super().__init__(self.flags.port)

    def answer(self, route, query, body, headers):
        key = self.variables.get("VLLM_API_KEY")
        is_guarded = route.startswith(("/v1", "/inference"))
        if key and is_guarded and headers.get("Authorization") != f"Bearer {key}":
            return 401, {"error": "Unauthorized"}
        method = getattr(self, "on_" + route.rpartition("/")[2], None)
        is_public = route.startswith("/v1") or route in ("/health", "/metrics", "/tokenize", "/detokenize")
        if method is None or not (is_public or self.variables.get("VLLM_SERVER_DEV_MODE")):
            return 404, {"detail": "Not Found"}
        if route.endswith("generate"):
            return method(**body)
        if route == "/tokenize" and not self.tokenizer.chat_template:
            return 400, {"error": "no chat template"}
        with self.model_lock:
            try:
                return 200, method(**query, **body or {})
            except (OSError, RuntimeError, KeyError) as error:
                return 500, {"error": str(error)}

    def on_health(self):
        return {}

    def on_metrics(self):
        return f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}\n'

    def on_models(self):
        adapters = [{"id": name, "root": path} for name, (path, _, _) in self.adapters.items()]
        own = {"id": self.flags.model, "root": self.flags.model, "max_model_len": self.max_tokens}
        return {"data": [own, *adapters]}

    def on_tokenize(self, messages):
        return {"tokens": self.tokenizer.apply_chat_template(messages, return_dict=False)}

    def on_detokenize(self, tokens):
        return {"prompt": self.tokenizer.decode(tokens)}

    @torch.no_grad()
    def on_completions(self, model, prompt, prompt_logprobs, **_):
        def scored(tokens):
            table = self.forward(torch.tensor([tokens]), None).logits[0].log_softmax(-1)
            return [
                {id: {"logprob": row[id].item()} for id in [token, *row.topk(prompt_logprobs).indices.tolist()]}
                for row, token in zip(table, tokens[1:], strict=False)
            ]

        return {"choices": [{"index": n, "prompt_logprobs": [None, *scored(row)]} for n, row in enumerate(prompt)]}

    def on_server_info(self, config_format):
        flags = self.flags
        model = {"model": flags.model, "dtype": "torch.float32"}
        config = {
            "model_config": model | {"max_model_len": self.max_tokens, "logprobs_mode": flags.logprobs_mode},
            "device_config": {"device": "cpu"},
            "lora_config": {"max_lora_rank": flags.max_lora_rank} if flags.enable_lora else None,
            "weight_transfer_config": json.loads(flags.weight_transfer_config or "null"),
        }
        name = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
        return {"vllm_config": config, "vllm_env": {name: name in self.variables}}

    def on_weight_info(self):
        return {"weight_version": self.label}

    def on_update_weight_version(self, new_version):
        self.label = new_version

    def on_pause(self, mode, clear_cache="true"):
        self.is_paused = True
        if clear_cache == "true":
            self.prefix_cache = {}
            self.cache_resets += 1

    def on_resume(self):
        self.is_paused = False
        self.model_lock.notify_all()

    def on_collective_rpc(self, method, kwargs):
        files = sorted(Path(kwargs["weights_path"]).glob("*.safetensors"))
        self.model.load_state_dict({name: tensor for file in files for name, tensor in load_file(file).items()})

    def on_load_lora_adapter(self, lora_name, lora_path):
        config = json.loads(Path(lora_path, "adapter_config.json").read_text())
        tensors = load_file(Path(lora_path, "adapter_model.safetensors"))
        self.adapters[lora_name] = lora_path, config["lora_alpha"] / config["r"], tensors

    def on_unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def on_get_world_size(self):
        return {"world_size": 1}

    def on_init_weight_transfer_engine(self, init_info):
        assert (init_info["rank_offset"], init_info["world_size"]) == (1, 2)

    def on_start_weight_update(self):
        self.received = {}

    def on_update_weights(self, update_info):
        for name, dtype, shape in zip(*(update_info[key] for key in ("names", "dtype_names", "shapes")), strict=True):
            self.received[name] = torch.empty(shape, dtype=getattr(torch, dtype)).copy_(self.receive())

    def on_finish_weight_update(self, weight_version):
        self.model.load_state_dict(self.received)
        self.label = weight_version

    def on_generate(self, token_ids, sampling_params, model=None, cache_salt=None):
        if model and model not in self.adapters:
            return 404, {"error": f"The model `{model}` does not exist."}
        adapter = self.adapters.get(model)
        options = sampling_params
        temperature = options["temperature"]
        stop_ids = [*options["stop_token_ids"], *([] if options.get("ignore_eos") else [self.tokenizer.eos_token_id])]
        generator = torch.Generator().manual_seed(options["seed"])
        tokens, log_probs, labels = [], [], []
        cache, resets, reason = None, None, None
        while reason is None:
            with self.model_lock, torch.no_grad(), self.adapted(adapter):
                if resets != self.cache_resets:
                    cache = self.cached_prefix(token_ids + tokens, (cache_salt, model))
                    resets = self.cache_resets
                new = torch.tensor([(token_ids + tokens)[cache.get_seq_length() :]])
                logits = self.forward(new, cache).logits[0, -1]
                labels.append(self.label)
                self.tokens += 1
            scores = logits / (temperature or 1)
            if top_k := options.get("top_k"):
                scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
            drawn = scores.softmax(-1).multinomial(1, generator=generator) if temperature else scores.argmax()
            tokens.append(int(drawn))
            reported = scores if self.flags.logprobs_mode == "processed_logprobs" else logits
            log_probs.append({"logprob": float(reported.log_softmax(-1)[tokens[-1]])})
            text = self.tokenizer.decode(tokens, skip_special_tokens=True)
            if tokens[-1] in stop_ids or any(stop in text for stop in options["stop"]):
                reason = "stop"
            elif len(tokens) == min(options["max_tokens"], self.max_tokens - len(token_ids)):
                reason = "length"
        spans = [{"version": label} for label, _ in groupby(labels)]
        choice = {"token_ids": tokens, "logprobs": {"content": log_probs}, "finish_reason": reason}
        return 200, {"choices": [choice | {"weight_versions": spans}]}

    def forward(self, tokens, cache):
        return self.model(input_ids=tokens, **{self.cache_name: cache}, use_cache=True)

    def cached_prefix(self, tokens, salt):
        prefix = tokens[: (len(tokens) - 1) // BLOCK * BLOCK]
        if (key := (*salt, *prefix)) not in self.prefix_cache:
            self.prefix_cache[key] = tf.DynamicCache(config=self.model.config)
            if prefix:
                self.forward(torch.tensor([prefix]), self.prefix_cache[key])
        return copy.deepcopy(self.prefix_cache[key])

    def adapted(self, adapter):
        """Waits out a pause, and adds the adapter's output to its layers'."""
        self.model_lock.wait_for(lambda: not self.is_paused)
        hooks = ExitStack()
        _, scale, tensors = adapter or (None, 0, {})
        for name, module in self.model.named_modules():
            if (a := tensors.get(f"base_model.model.{name}.lora_A.weight")) is not None:
                delta = scale * tensors[f"base_model.model.{name}.lora_B.weight"] @ a
                hooks.enter_context(module.register_forward_hook(lambda _, x, y, delta=delta: y + x[0] @ delta.T))
        return hooks


if __name__ == "__main__":
    MockVllm(sys.argv[1:], os.environ).thread.join()

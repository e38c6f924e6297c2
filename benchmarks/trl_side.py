"""Trains a benchmark job with TRL at its fastest: fused Adam, no activation checkpointing, and autocast like ours."""

import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import peft
import torch
import transformers
from jobs import ALPHA, EPOCHS, GROUP, KL_COEF, MINIBATCHES, RANK, SENTIMENT, Job, Turns, brevity, serve
from torch import Tensor, nn

from rlhf.runtime import hardware

FASTEST = {"optim": "adamw_torch_fused", "gradient_checkpointing": False}
SILENT = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
NEVER_SAMPLED = {"Ā", "w1023"}  # byte 0 in a byte-level vocabulary, and the last word of a random model's


class TextReward(nn.Module):
    """A reward of the text, in the form of the only reward that TRL's PPO takes: a trunk and a `score` layer.

    The trunk's hidden state has one element, which at every position is the reward.
    """

    base_model_prefix = "trunk"

    def __init__(self, tokenizer: Any, reward: Callable[[list[str]], list[float]]) -> None:
        super().__init__()
        self.tokenizer, self.reward, self.score = tokenizer, reward, nn.Identity()

    def trunk(self, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> SimpleNamespace:
        unpadded = [row[real].tolist() for row, real in zip(input_ids, attention_mask, strict=True)]
        rewards = self.reward(self.tokenizer.batch_decode(unpadded, skip_special_tokens=True))
        hidden_states = torch.tensor(rewards, device=input_ids.device)[:, None, None].expand(*input_ids.shape, 1)
        return SimpleNamespace(hidden_states=[hidden_states])


def sentiment(job: Job) -> Callable[[list[str]], list[float]]:
    dtype = hardware.DTYPES[job.precision]
    classify = transformers.pipeline("text-classification", SENTIMENT, batch_size=job.episodes, dtype=dtype)
    return lambda texts: [top["score"] if top["label"] == "POSITIVE" else 1 - top["score"] for top in classify(texts)]


class Peer(transformers.TrainerCallback):
    def __init__(self, job: Job, turns: Turns, output: str) -> None:
        self.job, self.turns, on_gpu = job, turns, torch.cuda.is_available()
        # As with us, frozen weights may be rounded. Continuous batching needs all rounded, and no autocast.
        self.is_continuous = job.trl_sampler != "generate"
        dtype = hardware.DTYPES[job.precision if job.lora or self.is_continuous else "fp32"]
        self.policy = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, padding_side="left")
        self.tokenizer.eos_token_id = self.policy.config.eos_token_id
        self.adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
        texts = datasets.Dataset.from_json(job.prompts, cache_dir=output)["prompt"]
        chats = bool(self.tokenizer.chat_template)
        self.prompts = [[{"role": "user", "content": text}] if chats else text for text in texts]
        self.arguments = FASTEST | SILENT | {"output_dir": output, "use_cpu": not on_gpu, "logging_steps": 1}
        self.arguments |= {
            "bf16": job.precision == "bf16" and not self.is_continuous,
            "per_device_train_batch_size": job.trl_rows,
        }
        self.arguments |= {"learning_rate": job.learning_rate, "lr_scheduler_type": "constant"}
        self.arguments |= {"gradient_accumulation_steps": job.episodes // job.trl_rows}

    def train(self) -> None:
        parts = {"processing_class": self.tokenizer, "model": self.policy, "callbacks": [self]}
        parts |= {"peft_config": self.adapter if self.job.lora else None}
        (self._ppo if self.job.algorithm == "ppo" else self._grpo)(parts).train()

    def _grpo(self, parts: dict[str, Any]) -> Any:
        import trl

        def shortness(completion_ids: list[list[int]], **_: Any) -> list[float]:
            return brevity(self.tokenizer.batch_decode(completion_ids, skip_special_tokens=True))

        arguments = self.arguments | {"beta": KL_COEF, "num_generations": GROUP, "max_steps": self.job.iterations}
        if self.is_continuous:
            batching = {"use_cuda_graph": self.job.trl_sampler == "graphs"}
            arguments |= {
                "use_transformers_continuous_batching": True,
                "transformers_continuous_batching_config": batching,
            }
        config = trl.GRPOConfig(**arguments, max_completion_length=self.job.new_tokens)
        rows = datasets.Dataset.from_list([{"prompt": prompt} for prompt in self.prompts])
        return trl.GRPOTrainer(**parts, args=config, reward_funcs=shortness, train_dataset=rows)

    def _ppo(self, parts: dict[str, Any]) -> Any:
        from trl.experimental import ppo

        job, tokenizer = self.job, self.tokenizer
        tokenizer.pad_token = min(NEVER_SAMPLED & tokenizer.get_vocab().keys())  # it would mask a stop token as padding
        critic = transformers.AutoModelForSequenceClassification.from_pretrained(
            job.model, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
        )
        if tokenizer.chat_template:
            rows = datasets.Dataset.from_dict(tokenizer.apply_chat_template(self.prompts, add_generation_prompt=True))
        else:
            rows = datasets.Dataset.from_dict(tokenizer(self.prompts))
        arguments = self.arguments | {"response_length": job.new_tokens, "temperature": 1.0, "stop_token": "eos"}
        arguments |= {"num_ppo_epochs": EPOCHS, "num_mini_batches": MINIBATCHES, "kl_coef": KL_COEF}
        trainer = ppo.PPOTrainer(
            **parts,
            args=ppo.PPOConfig(**arguments, total_episodes=job.episodes * job.iterations, num_sample_generations=0),
            ref_model=None,
            value_model=critic,
            reward_model=TextReward(tokenizer, sentiment(job) if job.sentiment else brevity),
            train_dataset=rows,
            eval_dataset=rows,
        )
        trainer.accelerator.gradient_accumulation_steps //= MINIBATCHES  # or it would take one step in each epoch
        return trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        hardware.keep_freed_memory(True)
        self.turns.begin()

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        logged = state.log_history[-1] if state.log_history else {}
        self.turns.end({"reward/mean": logged.get("objective/scores"), "kl/mean": logged.get("objective/kl")})
        if self.job.snapshots:
            for part in (self.policy, self.tokenizer):
                part.save_pretrained(Path(self.job.snapshots, str(state.global_step)))
        if state.global_step < self.job.iterations:
            self.turns.begin()


def train(job: Job, turns: Turns, output: str) -> None:
    hardware.keep_freed_memory(False)  # until its models are loaded, as rlhf does
    autocasts = job.precision != "fp32" and job.trl_sampler == "generate"
    os.environ["ACCELERATE_MIXED_PRECISION"] = job.precision if autocasts else "no"  # PPO reads only this
    Peer(job, turns, output).train()


if __name__ == "__main__":
    serve(train)

"""Mixtures, multimodal models and unusual adapters on two sharded processes, against one process.

Run as a module, this is what each process of the launch does.
"""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlhf.config.supervised import SftConfig
from rlhf.supervised.trainer import SupervisedTrainer
from tests import launching, tiny
from tests.models.test_idle_settings import BARE_EXPERTS, mixture
from tests.models.test_loading import with_more_tokens
from tests.models.test_policy import adapted
from tests.models.test_round_trip import stock

CASES = {
    "router": {},
    "experts": {"lora": {"rank": 2}},
    "multimodal": {"lora": {"rank": 2, "target_modules": ["q_proj"]}, "gradient_checkpointing": True},
    "adapter": {},
}


def run_all(models, folder):
    for case, own in CASES.items():
        settings = {"model": str(models / case), "micro_batch_tokens": 40, "learning_rate": 1e-3} | tiny.QUICK | own
        data = {"data": tiny.ANSWERS, "eval_data": tiny.ANSWERS[:1]}
        runs = {
            "train": tiny.trainer(
                output=folder / f"{case} train", reward=tiny.varied, batch_size=7, iterations=1, **settings
            ),
            "sft": SupervisedTrainer(SftConfig(output=folder / f"{case} sft", epochs=1, **data | settings)),
        }
        for command, run in runs.items():
            gradients = tiny.gradients(run)
            run.run()
            if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
                save_file(gradients, folder / f"{case} {command}.safetensors")
    tiny.train_reward(str(models / "multimodal"), output=folder / "reward", **CASES["multimodal"])


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_pitfall_12_two_sharded_processes_train_and_save_as_one_does(tmp_path):
    tiny.save("router", mixture())
    tiny.save("experts", tiny.model("gpt_oss", **BARE_EXPERTS))
    tiny.save("multimodal", tiny.multimodal("gemma3"))
    adapted(with_more_tokens(), init_lora_weights="pissa").save_pretrained("adapter")
    run_all(tmp_path, tmp_path / "one")
    launching.run("fsdp2", "-m", __name__, tmp_path, tmp_path / "two", processes=2)
    for name in (f"{case} {command}" for case in CASES for command in ("train", "sft")):
        found, expected = (load_file(f"{folder}/{name}.safetensors") for folder in ("two", "one"))
        assert tiny.relative_error(found, expected) < 1e-4, name
        found, expected = (tiny.logits(stock(f"{folder}/{name}/model")) for folder in ("two", "one"))
        torch.testing.assert_close(found, expected, atol=1e-2, rtol=0)


if __name__ == "__main__":
    run_all(*map(Path, sys.argv[1:]))

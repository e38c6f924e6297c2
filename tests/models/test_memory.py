"""The ways to need less memory: each must save some, and change nothing else."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import rlhf
from rlhf.batch import Batch
from rlhf.config.runtime import RuntimeSettings
from rlhf.inference.paged_sampler import PagedSampler
from rlhf.models import model_utils
from rlhf.rl.learner import Learner
from rlhf.runtime.cpu_offload import CpuOffload
from rlhf.runtime.disk_offload import DiskOffload
from rlhf.runtime.processes import Runtime
from tests import launching, tiny


def bytes_kept_for_backward(run):
    batch, storages = Batch.of(tiny.roll_out(run)), {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = run.learner.loss(batch, 0, True)  # noqa: F841 (it keeps the graph alive)
    return sum(storages.values())


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3_moe"])
@pytest.mark.parametrize(
    "tuning",
    [
        {"critic": {"model": "separate"}},
        {"top_layers": 3},
        {"lora.rank": 2, "lora.target_modules": r".*(q_proj|c_attn)"},
    ],
    ids=["all", "top", "lora"],
)
def test_activation_checkpointing_keeps_less_and_gives_the_same_gradients(architecture, tuning):
    plain, lean = (
        tiny.trainer(
            model=tiny.model(architecture, num_hidden_layers=4), gradient_checkpointing=on, reward=tiny.varied, **tuning
        )
        for on in (False, True)
    )
    assert bytes_kept_for_backward(lean) < 0.4 * bytes_kept_for_backward(plain)
    assert tiny.relative_error(tiny.gradients(lean), tiny.gradients(plain)) < 1e-6


def test_the_samplers_budget_bounds_its_cache_and_copies_and_changes_no_episode():
    def episodes(**settings):
        run = tiny.trainer(stop=[], max_new_tokens=60, model=tiny.model("llama", num_hidden_layers=8), **settings)
        sampler = run.rollouts.spec.engine.sampler
        caches = []
        run.model.get_input_embeddings().register_forward_hook(
            lambda *_: caches.extend(layer.untyped_storage().nbytes() for layer in sampler.cache.layers.values())
        )
        return [episode.tokens for episode in tiny.roll_out(run)], max(caches) + sampler.model.weights.size

    (free, free_cache), (bound, bound_cache) = episodes(), episodes(sampler_memory_gb=3e-4)
    assert bound == free and 2e5 < bound_cache <= 3e5 < free_cache


@pytest.mark.parametrize("architecture", ["llama", "roberta", "deberta-v2", "skips"])
def test_an_offloaded_reward_model_is_copied_once_for_all_micro_batches(architecture, monkeypatch):
    reward = tiny.save("reward", tiny.classifier("llama" if architecture == "skips" else architecture))
    runs = [tiny.trainer(reward=reward, reward_device=where, micro_batch_tokens=20) for where in ("cpu", "offload")]
    for run in runs if architecture == "skips" else ():  # its last block also reads what the first one's MLP gave
        first, last = run.rollouts.spec.scorer.classifiers[0].model.model.layers
        first.mlp.register_forward_hook(lambda module, _, output: setattr(module, "last", output))
        last.mlp.register_forward_hook(lambda _, __, output, mlp=first.mlp: output + vars(mlp).pop("last"))
    expected = [episode.score for episode in tiny.roll_out(runs[0], [1, 2, 3] * 2)]
    tiny.roll_out(runs[1], [1, 2, 3])  # the first scoring also runs the parity check
    loaded = CpuOffload.loaded
    copies = []
    monkeypatch.setattr(CpuOffload, "loaded", contextmanager(lambda self: counted(self)))

    def counted(offload):
        copies.append(offload)
        with loaded(offload):
            yield

    assert [episode.score for episode in tiny.roll_out(runs[1], [1, 2, 3] * 2)] == expected
    assert (len(copies) == len(set(copies)) == 3) == (architecture != "skips")


def test_an_offloaded_reward_model_holds_one_block_at_a_time_and_scores_the_same():
    reward = tiny.save("reward", tiny.classifier("llama"))
    kept, offloaded = (tiny.trainer(reward=reward, reward_device=where) for where in ("cpu", "offload"))
    model, present = offloaded.rollouts.spec.scorer.classifiers[0].weights.model, []
    for block in model_utils.blocks(model):
        block.mlp.register_forward_hook(lambda *_: present.append([b.mlp.up_proj.weight.numel() > 0 for b in stack]))
    stack = model_utils.blocks(model)
    assert [e.score for e in tiny.roll_out(offloaded)] == [e.score for e in tiny.roll_out(kept)]
    assert present and set(map(tuple, present)) == {(True, False), (False, True)}
    assert sum(weight.numel() for weight in model.parameters()) == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_4_bit_base_learns_and_stays_as_it_was(precision):
    base = tiny.save("base", tiny.model("llama", hidden_size=64, intermediate_size=128))
    settings = {"iterations": 20, "batch_size": 32, "learning_rate": 5e-3, "kl.coef": 1e-9, "precision": precision}
    run = tiny.trainer(model=base, load_in_4bit=True, lora={"rank": 8}, **settings)
    assert run.model.model.layers[0].mlp.up_proj.base_layer.weight.nbytes == 64 * 128 // 2
    before, lines = tiny.weights(run.model), run.run().metrics[1:]
    assert all("lora_" in name for name in tiny.changed(before, run.model))
    assert lines[0]["kl/mean"] < 0.02 and all(line["policy/ratio_error"] < 0.05 for line in lines)
    first, last = (sum(line["reward/mean"] for line in part) / 3 for part in (lines[:3], lines[-3:]))
    assert last > first + 0.05
    assert len(tiny.roll_out(run, [0])) == 1  # bitsandbytes has another kernel for a single row


def test_an_adapter_fetches_no_kernel_from_the_hub(model_folder):
    program = (
        "import kernels; kernels.get_kernel = lambda *_, **__: print('fetched'); from tests import tiny;"
        f"tiny.trainer(model={model_folder!r}, lora={{'rank': 2}}); import bitsandbytes, kernels; kernels.get_kernel()"
    )
    pytest.importorskip("kernels")
    assert subprocess.check_output([sys.executable, "-c", program], env=launching.environment()) == b"fetched\n"


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"load_in_4bit": True}, "Set lora.rank"),
        ({"load_in_4bit": True, "lora.rank": 2, "model": tiny.model()}, "already loaded"),
        ({"reward_device": "cuda:99"}, "this machine has only"),
    ],
)
def test_a_memory_setting_that_cannot_work_is_refused(settings, message, model_folder):
    with pytest.raises(rlhf.UsageError, match=message):
        tiny.trainer(**{"model": model_folder, "reward": tiny.save("reward", tiny.classifier("llama"))} | settings)


def exhaust(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    "target, setting",
    [
        ((PagedSampler, "_decode"), "sampler_memory_gb"),
        (("transformers.LlamaForSequenceClassification.forward",), "reward_device"),
        (("rlhf.rollout.token_stats.kl_and_entropy",), "micro_batch_tokens"),
        (("rlhf.models.critic.ValueHead.start",), "micro_batch_tokens"),
        ((Learner, "loss"), "gradient_checkpointing"),
        ((torch.optim.Adam, "step"), "lora.rank"),
    ],
    ids=["sampler", "reward model", "reference", "critic", "pass", "step"],
)
def test_out_of_memory_names_the_settings_and_the_run_can_go_on(target, setting, monkeypatch):
    settings = {"reward": tiny.save("reward", tiny.classifier("llama")), "iterations": 3}
    run = iter(tiny.trainer(output="run", **settings))
    next(run)
    with monkeypatch.context() as patch, pytest.raises(rlhf.TrainingError, match=f"Out of memory.*{setting}"):
        patch.setattr(*target, exhaust)
        next(run)
    resumed = tiny.trainer(output="run", **settings)
    assert resumed.iteration == (0 if target[-1] == "step" else 1)  # half a step is nothing to save
    assert tiny.outcome(resumed.run().output) == tiny.outcome(tiny.train(**settings).output)


def test_out_of_memory_while_loading_names_the_settings_that_help(monkeypatch):
    monkeypatch.setattr("rlhf.models.trainable_policy.place", exhaust)
    with pytest.raises(rlhf.TrainingError, match=r"Out of memory while loading.*load_in_4bit"):
        tiny.trainer()


def test_offloading_resizes_no_storage_which_mps_cannot(monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "resize_", None)
    originals = [torch.randn(3, 5).bfloat16().T, torch.tensor(2.0), torch.randn(0, 4), torch.randn(7)]
    offload = DiskOffload()
    kept = [offload.put(tensor.clone()) for tensor in originals]
    for _ in range(2):
        assert not any(tensor.untyped_storage().nbytes() for tensor in kept)
        with offload.loaded():
            assert all(map(torch.equal, kept, originals)) and kept[0].stride() == (1, 5)


def test_cudnns_attention_is_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    Runtime(RuntimeSettings(device="cpu"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()

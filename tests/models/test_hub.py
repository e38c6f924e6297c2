"""Models by their hub names. The hub is a cache folder in offline mode, so no request leaves the process."""

import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers as tf

import rlhf
from rlhf.cli import main
from tests import tiny
from tests.models.test_loading import assert_same, loaded
from tests.models.test_policy import adapted


@pytest.fixture(autouse=True)
def offline_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


def snapshot(name, revision):
    """The folder of this revision's files."""
    repository = Path("hub", f"models--{name.replace('/', '--')}")
    commit = hashlib.sha1(revision.encode()).hexdigest()
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
    return repository / "snapshots" / commit


def two_revisions():
    """They differ in their config, weights, tokenizer and generation config. Returns the model at `v1`."""
    tiny.save(snapshot("owner/model", "main"), tiny.model("gpt2"), tiny.tokenizer(reverse=True))
    first = tiny.model("llama")
    first.generation_config.eos_token_id = [tiny.EOS, 77]
    tiny.save(snapshot("owner/model", "v1"), first)
    return first


def test_a_revision_is_used_for_every_file_and_named_by_the_saved_adapter():
    first = two_revisions()
    run = tiny.trainer(model="owner/model", revision="v1", lora={"rank": 2}, output="run", learning_rate=1e-2)
    assert_same(run.model, first)
    assert run.tokenizer.get_vocab() == tiny.tokenizer().get_vocab()
    assert 77 in run.rollouts.spec.env.stop_ids
    run.run()
    saved = json.loads(Path("run/model/adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("owner/model", "v1")
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained("run/model"), run.model)
    assert_same(loaded("run/model"), run.model)
    rlhf.export("run", "merged", merge=True)
    assert_same(tf.AutoModelForCausalLM.from_pretrained("merged"), run.model)
    shutil.copytree(snapshot("owner/model", "v1"), "copy")
    main(["export", "run", "--output", "from_copy", "--model", "copy"])
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained("from_copy"), run.model)


def test_an_adapters_revision_is_its_own_and_its_base_has_another():
    two_revisions()
    tuned = adapted(tf.AutoModelForCausalLM.from_pretrained("owner/model", revision="v1"), revision="v1")
    tuned.save_pretrained(snapshot("owner/adapter", "v2"), save_embedding_layers=False)
    assert_same(loaded("owner/adapter", revision="v2"), tuned)


def test_the_baseline_of_an_evaluation_is_the_revision_that_the_run_started_from(capsys):
    two_revisions()
    tiny.train(model="owner/model", revision="v1", lora={"rank": 2}, output="run", learning_rate=1e-9)
    tiny.write_prompts("prompts.jsonl")
    scoring = ["--prompts", "prompts.jsonl", "--reward", "tests.tiny:lower_case", "--max_new_tokens", "8"]
    for subject in ("run", "run/model"):
        capsys.readouterr()
        main(["evaluate", subject, *scoring, "--precision", "fp32", "--json"])
        assert json.loads(capsys.readouterr().out)["after"]["eval/kl/mean"] < 1e-5


def test_a_reward_model_starts_from_its_revision():
    two_revisions()
    folder = tiny.train_reward("owner/model", revision="v1").output / "model"
    assert tf.AutoConfig.from_pretrained(folder).model_type == "llama"


def test_pitfall_23_a_revision_that_would_do_nothing_is_refused(model_folder):
    two_revisions()
    for model, message in [(model_folder, "local folder"), (tiny.model(), "already loaded"), ("owner/model", "'v9'")]:
        with pytest.raises(rlhf.UsageError, match=message):
            tiny.trainer(model=model, revision="v9")


def test_naming_a_model_without_safetensors_asks_for_no_conversion(monkeypatch):
    folder = Path(tiny.save(snapshot("owner/old", "main"), tiny.model()))
    (folder / "model.safetensors").unlink()
    torch.save(tiny.model().state_dict(), folder / "pytorch_model.bin")
    asked = []
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)  # the sentiment reward sets it
    monkeypatch.setattr(tf.modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(tf.modeling_utils, "auto_conversion", lambda name, **_: asked.append(name) or (None,) * 3)
    for settings in ({"model": "owner/old"}, {"critic": {"model": "owner/old"}}, {"reward": "owner/old"}):
        with pytest.raises(rlhf.UsageError, match="safetensors"):
            tiny.trainer(**settings)
    assert not asked
    with pytest.raises(OSError):
        tf.AutoModelForCausalLM.from_pretrained("owner/old", use_safetensors=True)
    assert asked == ["owner/old"]  # so the stand-in would have seen it

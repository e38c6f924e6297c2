"""The decode step that CUDA would capture, traced once and replayed."""

import pytest
import torch

import rlhf
from rlhf.inference import decode_step
from rlhf.inference.inference_weights import InferenceWeights
from tests import dialogues, tiny
from tests.inference import traced

LORA = {"lora": {"rank": 2}}
PAGED = [name for name in tiny.ARCHITECTURES if name not in tiny.HYBRIDS]


def sampler_of(run):
    return run.rollouts.spec.engine.sampler


def assert_matches_the_plain_pass(run, episodes):
    for episode in episodes:
        assert episode.stats.log_probs == pytest.approx(tiny.stock_log_probs(run.model, episode), abs=1e-5, rel=1e-5)


@pytest.mark.parametrize(
    "architecture, tuning",
    [(name, {}) for name in PAGED]
    + [("qwen2", LORA)]
    + [tiny.wide(name, LORA) for name in ("gpt2", "qwen3_moe", "gemma3_text")],
    ids=str,
)
def test_a_replay_on_other_rows_and_new_weights_matches_the_plain_pass(architecture, tuning, monkeypatch, caplog):
    traces = traced.as_on_cuda(monkeypatch)
    settings = {"stop": [], "max_new_tokens": 20, "learning_rate": 2e-3, "evaluation": {"every": 0}, "batch_size": 4}
    run = tiny.trainer(model=tiny.model(architecture), prompts=["a", "to be", "so"], **settings | tuning)
    assert sampler_of(run).model.paths.graphs and not caplog.messages
    before = tiny.weights(run.model)
    next(iter(run))
    captured = len(traces)
    assert_matches_the_plain_pass(run, tiny.roll_out(run, [2, 1, 1, 0]))
    assert len(traces) == captured and tiny.changed(before, run.model)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("tuning", [{}, LORA], ids=["all", "lora"])
def test_graphs_are_captured_once_in_a_run_though_the_memory_is_given_back(precision, tuning, monkeypatch):
    traces = traced.as_on_cuda(monkeypatch)
    settings = {"prompts": ["to be", "or no", "t to "], "iterations": 4, "learning_rate": 1e-2, "precision": precision}
    run = tiny.trainer(model=tiny.model("llama"), **settings | tuning)
    counts = []
    for line in run:
        counts.append(len(traces))
        assert line["policy/ratio_error"] < (1e-5 if precision == "fp32" else 0.05)
        assert not sampler_of(run).cache.layers and sampler_of(run).model.weights.arena is None
    assert counts[1] == counts[-1] <= 6


def test_graphs_are_captured_again_if_the_memory_comes_back_elsewhere(monkeypatch):
    traces = traced.as_on_cuda(monkeypatch, keeps_addresses=False)
    run = tiny.trainer(model=tiny.model("llama"), learning_rate=1e-2, evaluation={"every": 0})
    next(iter(run))
    captured = len(traces)
    assert_matches_the_plain_pass(run, tiny.roll_out(run))
    assert len(traces) > captured


@pytest.mark.parametrize("settings", [{"stop": [250, "e", "ab"]}, {"environment": dialogues.Chatter}], ids=str)
def test_graphs_sample_the_episodes_that_a_cpu_does(settings, monkeypatch):
    def tokens():
        episodes, _ = dialogues.rolled_out(batch_size=20, max_new_tokens=19, sampler_memory_gb=2e-4, **settings)
        return [(episode.tokens, episode.ending) for episode in episodes]

    expected = tokens()
    traced.as_on_cuda(monkeypatch)
    assert tokens() == expected


@pytest.mark.parametrize("tuning, limit", [({}, 700), tiny.wide(LORA, 1000)], ids=["all", "lora"])
def test_a_step_of_24_blocks_has_few_operations(tuning, limit, monkeypatch):
    traces = traced.as_on_cuda(monkeypatch)
    network = tiny.model("qwen2", num_hidden_layers=24, initializer_range=0.02).bfloat16()
    assert sampler_of(tiny.trainer(model=network, precision="bf16", **tuning)).model.paths.graphs
    operations = traced.kernels(traces[-1])
    assert 24 * 10 < len(operations) <= limit
    assert not any("repeat" in str(operation) for operation in operations)


def bake_in_the_length(monkeypatch):
    init = decode_step.DecodePass.__init__
    monkeypatch.setattr(
        decode_step.DecodePass,
        "__init__",
        lambda self, cache, table, positions, groups: init(
            self, cache, table, positions.clamp(max=max(positions.tolist())), groups
        ),
    )


def cut_at_the_first_bucket(monkeypatch):
    """Only a graph does so, which is wrong only once a row has crossed into the next bucket."""
    captured = decode_step.DecodeStep._captured

    def with_short_groups(self, step, inputs):
        groups = [(size, decode_step.SHORTEST_LENGTH) for size, _ in step.args[0]]
        return captured(self, lambda own: step.func(groups, *step.args[1:], own), inputs)

    monkeypatch.setattr(decode_step.DecodeStep, "_captured", with_short_groups)


def read_on_the_host(monkeypatch):
    draw = decode_step.next_tokens
    monkeypatch.setattr(
        decode_step, "next_tokens", lambda *own: draw(*own[:4], own[4] + 0 * own[4].max().item(), own[5])
    )


def copy_from_the_host(monkeypatch):
    draw = decode_step.next_tokens
    monkeypatch.setattr(decode_step, "next_tokens", lambda *own: draw(*own[:4], own[4] + torch.tensor([0]), own[5]))


def keep_stale_weights(monkeypatch):
    monkeypatch.setattr(InferenceWeights, "keep", lambda self, tensor: tensor.detach().clone())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "plant", [bake_in_the_length, cut_at_the_first_bucket, read_on_the_host, copy_from_the_host, keep_stale_weights]
)
def test_the_parity_check_catches_a_fault_in_a_graph_and_the_run_is_right_without(
    plant, precision, monkeypatch, caplog
):
    traced.as_on_cuda(monkeypatch)
    plant(monkeypatch)
    run = tiny.trainer(model=tiny.model("llama"), learning_rate=1e-2, precision=precision, **LORA)
    assert not sampler_of(run).model.paths.graphs
    assert caplog.text.count("WARNING") == 1 and "without CUDA graphs" in caplog.text
    assert all(line["policy/ratio_error"] < (1e-4 if precision == "fp32" else 0.05) for line in run)


def test_a_rotation_that_reads_the_host_samples_without_graphs(monkeypatch, caplog):
    traced.as_on_cuda(monkeypatch)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    run = tiny.trainer(model=tiny.model("llama", rope_parameters=rope))
    assert_matches_the_plain_pass(run, tiny.roll_out(run))
    assert sampler_of(run).model.paths.paged and "without CUDA graphs" in caplog.text


def test_the_check_of_the_graphs_leaves_the_weights_as_they_were_and_the_engine_conforms(monkeypatch):
    traced.as_on_cuda(monkeypatch)
    network = tiny.model("llama")
    before = tiny.weights(network)
    run = tiny.trainer(model=network)
    assert not tiny.changed(before, network)
    rlhf.check_engine(run.rollouts.spec.engine, run.model, run.tokenizer)


def test_a_hook_that_is_added_later_and_reads_the_host_runs_without_graphs_until_it_is_removed(monkeypatch, caplog):
    traces = traced.as_on_cuda(monkeypatch)
    run = tiny.trainer(model=tiny.model("llama"))
    tiny.roll_out(run)
    with run.model.model.norm.register_forward_hook(
        lambda _, __, output: output * (1 + output.isfinite().all().item())
    ):
        assert_matches_the_plain_pass(run, tiny.roll_out(run))
    captured = len(traces)
    assert_matches_the_plain_pass(run, tiny.roll_out(run))
    assert caplog.text.count("A hook on the model cannot be captured") == 1 and len(traces) > captured


def test_trained_experts_run_in_half_precision_and_follow_their_updates(monkeypatch):
    traces = traced.as_on_cuda(monkeypatch)
    run = tiny.trainer(model=tiny.model("qwen3_moe"), precision="bf16", learning_rate=1e-2, reward=tiny.varied)
    assert all(line["policy/ratio_error"] < 0.05 for line in run) and sampler_of(run).model.paths.graphs
    constants = (value for value in (*vars(traces[-1]).values(), *traces[-1].buffers()) if torch.is_tensor(value))
    assert {value.dtype for value in constants if value.shape[:1] == (4,) and value.ndim == 3} == {torch.bfloat16}


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text"])
def test_a_gpus_form_of_the_norm_is_exact(architecture, monkeypatch):
    monkeypatch.setattr("rlhf.inference.fused_layers.WITHOUT_A_NORM_KERNEL", ())
    network = tiny.model(architecture)
    for name, weight in network.named_parameters():
        if "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    run = tiny.trainer(model=network)
    assert sampler_of(run).model.paths.fused
    assert_matches_the_plain_pass(run, tiny.roll_out(run))

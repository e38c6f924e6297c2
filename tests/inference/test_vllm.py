"""vLLM as an engine. Each test runs on a mock, and with `-m wide` also on the real `vllm`, if that is on the PATH."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.cli import main
from rlhf.inference.vllm import launch, setup, weight_files
from tests import dialogues, launching, tiny
from tests.inference.mock_vllm import MockVllm
from tests.inference.servers import DIRECT, Gateway, RealVllm

LORA = {"lora": {"rank": 4}}
FLAGS = ["--logprobs-mode", "processed_logprobs", "--max-model-len", "auto"]
LORA_FLAGS = ["--enable-lora", "--max-loras", "3"]
VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}  # the least for vLLM
NEEDS_VLLM = pytest.mark.skipif(not shutil.which("vllm"), reason="vLLM is not installed")


def save_llama(folder, **options):
    network = tiny.model("llama", **SHAPE | {"initializer_range": 0.1} | options)
    return tiny.save(folder, network, tiny.tokenizer(tiny.TEMPLATE))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module", params=["mock", pytest.param("real", marks=[pytest.mark.wide, NEEDS_VLLM])])
def kind(request):
    return request.param


def start(kind, model, flags=FLAGS, variables=VARIABLES, port=None):
    arguments = ["serve", model, "--port", str(port or launching.free_port()), *flags]
    return (MockVllm if kind == "mock" else RealVllm)(arguments, variables)


@pytest.fixture(scope="module")
def lasting(kind, llama):
    """Gives the server for whole weights or for adapters. They are shared, since a real one takes long to start."""
    servers = {}

    def server_for(settings):
        has_adapter = "lora" in settings
        if has_adapter not in servers:
            servers[has_adapter] = start(kind, llama, FLAGS + LORA_FLAGS * has_adapter)
        return servers[has_adapter]

    yield server_for
    for server in servers.values():
        server.kill()


@pytest.fixture
def own():
    """Kills the servers that are passed through it, at the end of the test."""
    servers = []
    yield lambda server: (servers.append(server), server)[1]
    for server in servers:
        server.kill()


def settings_for(model, engine, **overrides):
    defaults = {"temperature": 0.7, "learning_rate": 3e-3, "reward": tiny.varied, "iterations": 3, "output": "run"}
    return {"model": model, "engine": engine, "prompt_format": "text"} | defaults | overrides


def lines_of(run="run"):
    return [line for line in tiny.read_lines(Path(run, "metrics.jsonl")) if "policy/ratio_error" in line]


class At(rlhf.Callback):
    """Acts once, while the iteration's episodes are being sampled."""

    def __init__(self, iteration, act):
        self.iteration = iteration
        self.acts = [act]

    def on_episode_start(self, run, episode):
        if run.iteration == self.iteration and not run.evaluating and self.acts:
            self.acts.pop()()


@pytest.mark.parametrize("settings", [{}, LORA], ids=["all", "lora"])
def test_vllm_conforms(lasting, llama, settings):
    run = tiny.trainer(model=llama, engine=lasting(settings).url, **settings)
    rlhf.check_engine(run.rollouts.spec.engine, run.model, run.tokenizer)
    run.close()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        LORA | {"algorithm": "grpo"},
        {"top_layers": 1, "environment": dialogues.Chatter, "prompt_format": "chat", "stop": ["e", "ab"]},
    ],
    ids=["ppo", "grpo with lora", "top layers and turns"],
)
def test_the_server_follows_the_learner_also_after_a_resume_and_nothing_is_left_behind(lasting, llama, settings):
    server = lasting(settings)
    settings = settings_for(llama, server.url + "/v1/", **settings)
    tiny.train(**settings | {"iterations": 2})
    tiny.train(**settings | {"iterations": 4})
    lines = lines_of()
    assert len(lines) == 4 and lines[-1]["kl/mean"] > 0.01 and lines[-1]["eval/kl/mean"] > 0.01
    assert max(line[key] for line in lines for key in ("policy/ratio_error", "sampler/log_prob_error")) < 1e-4
    assert os.listdir() == ["run"] and len(DIRECT.get(f"{server.url}/v1/models").json()["data"]) == 1


@pytest.mark.parametrize("settings", [{}, tiny.wide(LORA)], ids=["all", "lora"])
def test_sampling_ahead_on_a_server_stays_within_the_bound(lasting, llama, settings):
    tiny.train(**settings_for(llama, lasting(settings).url, max_staleness=2, iterations=6, **settings))
    lines = lines_of()
    assert max(line["rollout/staleness_max"] for line in lines) in (1, 2)
    assert max(line["sampler/log_prob_error"] for line in lines) < 1e-4 < lines[-1]["kl/mean"]


def keep_the_prefix_cache(route, query, body):
    if route == "/pause":
        query["clear_cache"] = "false"
    elif route.endswith("generate"):
        body["cache_salt"] = salts.setdefault(os.getcwd(), body["cache_salt"])


def miss_updates(route, query, body):
    if route == "/collective_rpc" and not body["kwargs"]["weights_path"].endswith("-0"):
        return 200, {}


def miss_updates_and_their_labels(route, query, body):
    if route == "/update_weight_version" and not body["new_version"].endswith("-0"):
        return 200, {}
    return miss_updates(route, query, body)


def reload_the_first_adapter(route, query, body):
    if route == "/v1/load_lora_adapter":
        path = Path(body["lora_path"])
        shutil.copytree(path.with_name("0-0"), path, dirs_exist_ok=True) if path.name != "0-0" else None


def hide_a_top_k(route, query, body):
    if route.endswith("generate"):
        body["sampling_params"]["top_k"] = 50


salts = {}


@pytest.mark.parametrize("max_staleness", [0, tiny.wide(1)])
@pytest.mark.parametrize(
    "fault, settings, updates, message",
    [
        (keep_the_prefix_cache, {}, 1, "stale prefix cache"),
        (miss_updates, {}, 1, "has missed an update"),
        (miss_updates_and_their_labels, {}, 1, "has missed an update"),
        (reload_the_first_adapter, LORA, 1, "has missed an update"),
        (hide_a_top_k, {}, 0, "hidden top-k"),
    ],
)
def test_pitfall_21_a_planted_fault_stops_the_run_before_a_wrong_update(
    lasting, own, llama, fault, settings, updates, message, max_staleness
):
    gateway = own(Gateway(lasting(settings), fault))
    trained_versions = []
    settings = settings_for(llama, gateway.url, max_staleness=max_staleness, evaluation={"every": 0}, **settings)
    run = tiny.trainer(**settings | {"iterations": 5})
    next_experience = run.rollouts.next

    def next_and_note(iteration):
        experience = next_experience(iteration)
        trained_versions.extend(set().union(*experience.rollout.versions.values()))
        return experience

    run.rollouts.next = next_and_note
    with pytest.raises((rlhf.TrainingError, rlhf.UsageError), match=message):
        run.run()
    run.close()
    assert set(trained_versions) == set(range(updates))
    assert tiny.trainer(**settings | {"engine": "local", "iterations": 5}).iteration >= updates


def test_pitfall_21_another_model_is_refused(lasting, llama, tmp_path_factory):
    """Whole weights replace the server's, so there only a config can differ."""
    cases = [
        (LORA, {"seed": 1}, "seems to serve another model"),
        ({}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, "seems to serve another model"),
        ({}, {"num_hidden_layers": 3}, "serves another model.*num_hidden_layers is 2, not 3"),
    ]
    for settings, options, message in cases:
        other = save_llama(tmp_path_factory.mktemp("other"), **options)
        with pytest.raises((rlhf.TrainingError, rlhf.UsageError), match=message):
            tiny.train(**settings_for(other, lasting(settings).url, **settings))
        assert not os.listdir()


def test_pitfall_21_raw_log_probs_are_refused_by_the_flag_and_by_their_values(kind, own, llama):
    server = own(start(kind, llama, flags=FLAGS[2:]))
    with pytest.raises(rlhf.UsageError, match=r"gives raw log-probs.*vllm serve .*--logprobs-mode processed_logprobs"):
        tiny.train(**settings_for(llama, server.url))

    def hide_the_flag(route, query, body):
        if route == "/server_info":
            return 200, DIRECT.get(server.url + route, params=query).text.replace("raw_logprobs", "processed_logprobs")

    with pytest.raises(rlhf.TrainingError, match="They are raw log-probs"):
        tiny.train(**settings_for(llama, own(Gateway(server, hide_the_flag)).url))
    assert not os.listdir()


def test_two_servers_share_the_groups_evenly_and_each_is_checked(kind, lasting, own, llama):
    gateways = [own(Gateway(lasting({}))), own(Gateway(own(start(kind, llama))))]
    prompts = [f"prompt {number}" for number in range(8)]
    settings = settings_for(llama, [gateway.url for gateway in gateways], prompts=prompts, evaluation={"every": 0})
    tiny.train(**settings | {"algorithm": "grpo", "batch_size": 32, "group_size": 4, "iterations": 1})
    bodies = [[body for route, body in gateway.requests if route.endswith("generate")] for gateway in gateways]
    episodes = [[body for body in own if body["sampling_params"]["max_tokens"] > 1] for own in bodies]
    first, second = ({tuple(body["token_ids"]) for body in own} for own in episodes)
    assert (len(first), len(second), len(first | second)) == (4, 4, 8)
    assert len({body["sampling_params"]["seed"] for own in episodes for body in own}) == 32
    gateways[1].change = hide_a_top_k
    with pytest.raises(rlhf.TrainingError, match=f"The server {gateways[1].url} does not sample"):
        tiny.train(**settings | {"output": "other"})


@pytest.mark.parametrize("failure", ["kill", tiny.wide("freeze")])
def test_when_one_of_two_servers_fails_the_other_takes_its_requests(kind, lasting, own, llama, failure, caplog):
    second = own(start(kind, llama))
    settings = settings_for(llama, f"{lasting({}).url},{second.url}", vllm={"timeout": 20})
    tiny.train(**settings, callbacks=At(2, getattr(second, failure)))
    assert [(line["episodes"], line["reward/invalid"]) for line in lines_of()] == [(8, 0)] * 3
    assert f"The server {second.url} " in caplog.text and "It is left out" in caplog.text


@pytest.mark.parametrize("settings", [tiny.wide({}), LORA | {"max_staleness": 1}], ids=["all", "lora ahead"])
def test_a_server_that_restarts_with_its_old_weights_is_waited_for_and_updated(kind, own, llama, settings):
    flags = FLAGS + LORA_FLAGS * ("lora" in settings)
    server = own(start(kind, llama, flags))

    def restart():
        server.kill()
        own(start(kind, llama, flags, port=server.port))

    tiny.train(**settings_for(llama, server.url, iterations=5, callbacks=At(4, restart), **settings))
    lines = lines_of()
    assert [line["reward/invalid"] for line in lines] == [0] * 5 and lines[-1]["kl/mean"] > 0.01
    assert max(line["sampler/log_prob_error"] for line in lines) < 1e-4


def test_a_server_that_stays_away_stops_the_run_resumably(kind, lasting, own, llama):
    server = own(start(kind, llama))
    settings = settings_for(llama, server.url, vllm={"timeout": 2 if kind == "mock" else 10})
    with pytest.raises(rlhf.TrainingError, match=r"No vLLM server has worked for .* cannot be reached"):
        tiny.train(**settings, callbacks=At(3, server.kill))
    with pytest.raises(rlhf.UsageError, match=r"cannot be reached.*VLLM_SERVER_DEV_MODE=1 vllm serve"):
        tiny.train(**settings)
    resumed = tiny.trainer(**settings | {"engine": [server.url, lasting({}).url], "vllm": {}})
    assert resumed.iteration == 2
    assert resumed.run().metrics[-1]["policy/ratio_error"] < 1e-4


def test_a_slow_completion_is_no_stall_and_a_failed_request_is_sent_again(lasting, own, llama, caplog):
    server = lasting({})
    mishaps = ["slow", "error"]

    def change(route, query, body):
        if route == "/metrics":
            return 200, f"vllm:generation_tokens_total {time.monotonic()}"
        if route.endswith("generate") and body["sampling_params"]["max_tokens"] > 1 and mishaps:
            return (500, {"error": "once"}) if mishaps.pop() == "error" else time.sleep(3)

    tiny.train(**settings_for(llama, own(Gateway(server, change)).url, iterations=1, vllm={"timeout": 15}))
    assert "status 500" in caplog.text and "has given no token" not in caplog.text
    assert lines_of()[0]["reward/invalid"] == 0


def test_the_key_reaches_the_server_and_no_file_and_leaves_some_routes_open(kind, own, llama, monkeypatch, capfd):
    key = "opensesame"
    server = own(start(kind, llama, variables=VARIABLES | {"VLLM_API_KEY": key}))
    settings = settings_for(llama, server.url, vllm={"api_key_env": "DOOR"})
    with pytest.raises(rlhf.UsageError, match="wants a key"):
        tiny.train(**settings)
    monkeypatch.setenv("DOOR", f"{key}\n")
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{launching.free_port()}")
    tiny.train(**settings)
    assert not any(key.encode() in content for content in tiny.contents(".").values())
    assert key not in "".join(capfd.readouterr())
    assert DIRECT.post(f"{server.url}/resume", json={}).status_code == 200


def test_a_server_is_not_taken_from_a_live_run_or_used_with_a_replaced_base(kind, own, llama, monkeypatch):
    server = own(start(kind, llama, FLAGS + LORA_FLAGS))
    first = tiny.trainer(**settings_for(llama, server.url))
    next(iter(first))
    with monkeypatch.context() as patch:
        patch.setattr(setup, "_engines", set())  # as in another process
        with pytest.raises(rlhf.UsageError, match="Another run is using the server"):
            tiny.trainer(**settings_for(llama, server.url, output="second"))
    first.run()
    with pytest.raises(rlhf.UsageError, match="An earlier run has replaced the weights"):
        tiny.trainer(**settings_for(llama, server.url, output="third", **LORA))
    with pytest.raises(rlhf.UsageError, match="takes no adapter of rank 32"):
        tiny.trainer(**settings_for(llama, server.url, output="third", lora={"rank": 32}))


def test_a_request_that_the_server_would_cut_is_refused(kind, own, llama):
    server = own(start(kind, llama, [*FLAGS, "--max-model-len", "96"]))
    with pytest.raises(rlhf.UsageError, match=r"takes 96 tokens \(--max-model-len\), and the run needs 117"):
        tiny.trainer(**settings_for(llama, server.url, max_new_tokens=90))
    engine = tiny.engine(**settings_for(llama, server.url))
    with pytest.raises(rlhf.UsageError, match="may reach 97 tokens"):
        engine.submit(rlhf.Request(0, [5] * 90, 7))
    engine.close()


def test_check_prints_a_command_that_starts_a_fit_server_and_then_tests_it(kind, own, llama, capsys):
    tiny.write_prompts("prompts.jsonl")
    port = launching.free_port()
    arguments = ["check", "--model", llama, "--prompts", "prompts.jsonl", "--reward", "reward_models.length:brevity"]
    arguments += ["--engine", f"http://127.0.0.1:{port}", "--lora.rank", "12", "--max_new_tokens", "4"]
    arguments += ["--precision", "fp32"]
    main([*arguments, "--no_weights"])
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "vllm serve" in line]
    words = shlex.split(line)
    variables = dict(word.split("=") for word in words[: words.index("vllm")])
    own((MockVllm if kind == "mock" else RealVllm)(words[words.index("serve") :], variables))
    main([*arguments, "--json"])
    report = json.loads(capsys.readouterr().out)["vllm"]
    assert report["servers"] == [f"http://127.0.0.1:{port}"] and 0 < report["log_prob_error"] < 1e-4
    assert os.listdir() == ["prompts.jsonl"]


@pytest.fixture
def executable(kind, tmp_path_factory):
    if kind == "real":
        return "vllm"
    path = tmp_path_factory.mktemp("bin") / "vllm"
    path.write_text(f'#!/bin/sh\nPYTHONPATH={tiny.ROOT} {sys.executable} -m tests.inference.mock_vllm "$@"\n')
    path.chmod(0o755)
    return str(path)


def test_a_runs_own_server_is_on_loopback_with_a_key_and_ends_with_it_even_after_a_kill(executable, llama):
    tiny.write_prompts("prompts.jsonl")
    arguments = ["train", "--model", llama, "--prompts", "prompts.jsonl", "--reward", "reward_models.length:brevity"]
    arguments += ["--engine", "vllm", "--vllm.executable", executable, "--max_new_tokens", "4", "--batch_size", "8"]
    arguments += ["--precision", "fp32", "--output", "run", "--iterations", "10000", "--evaluation.every", "0"]
    process = subprocess.Popen([sys.executable, "-m", "rlhf", *arguments], env=launching.environment())
    try:
        while not Path("run/metrics.jsonl").exists():
            assert process.poll() is None
            time.sleep(0.1)
        children = psutil.Process(process.pid).children(recursive=True)
        ports = [link.laddr for child in children for link in child.net_connections() if link.status == "LISTEN"]
        assert ports and {address.ip for address in ports} <= {"127.0.0.1", "::ffff:127.0.0.1"}
        (log,) = Path().glob(".vllm-weights-*/server-*.log")
        assert DIRECT.get(f"http://127.0.0.1:{log.stem.partition('-')[2]}/v1/models").status_code == 401
    finally:
        process.send_signal(signal.SIGKILL)
        process.wait()
    deadline = time.monotonic() + 20
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert sorted(os.listdir()) == ["prompts.jsonl", "run"]


def test_a_runs_own_server_that_cannot_start_is_quoted_and_leaves_only_its_log(llama):
    Path("vllm").write_text('#!/bin/sh\necho "ValueError: no room for $VLLM_API_KEY"\nexit 3\n')
    Path("vllm").chmod(0o755)
    before = psutil.Process().children()
    with pytest.raises(rlhf.TrainingError, match=r"exited with status 3 \(ValueError: no room for <secret>\)"):
        tiny.trainer(model=llama, engine="vllm", vllm={"executable": "./vllm"})
    with pytest.raises(rlhf.UsageError, match="no program 'absent'"):
        tiny.trainer(model=llama, engine="vllm", vllm={"executable": "absent"})
    (log,) = set(os.listdir()) - {"vllm"}
    assert Path(log).read_text() == "ValueError: no room for <secret>\n" and psutil.Process().children() == before


@pytest.mark.parametrize(
    "gpus, size, heads, expected",
    [([], None, 8, [[]]), ([1, 2, 3], None, 8, [[1], [2], [3]]), ([2, 3, 4, 5], None, 14, [[2, 3], [4, 5]])],
)
def test_gpus_are_split_into_servers_that_can_share_the_heads(gpus, size, heads, expected):
    assert launch.gpus_by_server(gpus, size, heads) == expected


def test_a_runs_own_servers_take_the_gpus_that_the_training_leaves(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert launch.server_gpus(rlhf.Config(**tiny.settings()).vllm, "cuda", {0, 1}) == [2, 3]
    with pytest.raises(rlhf.UsageError, match="needs a GPU that the training does not use"):
        launch.server_gpus(rlhf.Config(**tiny.settings()).vllm, "cuda", {0, 1, 2, 3})


SHARDED_CASES = {
    "lora": LORA,
    "all": {"critic": {"model": "separate"}},
    "ahead": {"max_staleness": 1, "iterations": 3},
    "replica": {"max_staleness": 1, "iterations": 3, "engine": "local"},
    "gathered": {"engine": "local"},
}


@pytest.mark.parametrize("names", [["all"], tiny.wide(list(SHARDED_CASES))], ids=["one", "every"])
def test_sharded_learners_gather_at_most_two_blocks_and_train_as_one_process_does(kind, own, tmp_path, names):
    """Seven episodes and small micro-batches give the processes different numbers of passes."""
    deep = save_llama(tmp_path / "deep", num_hidden_layers=4)
    server = own(start(kind, deep, FLAGS + LORA_FLAGS))
    common = {"batch_size": 7, "micro_batch_tokens": 32, "iterations": 2, "learning_rate": 1e-3}
    common = {key: value for key, value in settings_for(deep, server.url, **common).items() if key != "reward"}
    runs = {name: common | SHARDED_CASES[name] | {"output": name} for name in names}
    if "lora" in runs:  # before whole weights replace the server's
        tiny.train(**runs["lora"] | {"output": "one-lora", "reward": tiny.varied})
    launching.run("fsdp2", "-m", "tests.inference.by_block", json.dumps(list(runs.values())), processes=2)
    tiny.train(**runs["all"] | {"output": "one-all", "reward": tiny.varied})
    for name in names:
        most = [json.loads(Path(f"{name}-{rank}.json").read_text()) for rank in (0, 1)]
        if name == "gathered":
            assert min(most) >= 4
            continue
        assert (
            1 <= min(most) <= max(most) <= 2 and max(line["sampler/log_prob_error"] for line in lines_of(name)) < 1e-4
        )
    for name in {"lora", "all"} & runs.keys():
        for line, expected in zip(*(tiny.without_times(lines_of(run)) for run in (name, f"one-{name}")), strict=True):
            assert line == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt2", "gpt_neox"])
def test_whole_weights_are_sent_as_save_pretrained_writes_them(architecture, tmp_path):
    network = type(tiny.model(architecture)).from_pretrained(tiny.save("saved", tiny.model(architecture)))
    published = weight_files.Published(tmp_path, 0, 0)
    weight_files.write(rlhf.PolicyWeights(network, with_frozen=True), published, torch.float32, kept=1)
    sent = {name: tensor for file in Path(published.label).iterdir() for name, tensor in load_file(file).items()}
    torch.testing.assert_close(sent, load_file("saved/model.safetensors"), rtol=0, atol=0)


def test_nccls_routes_and_broadcasts_come_in_the_order_that_vllm_reads_them(own, llama, monkeypatch):
    """A queue stands in for NCCL, which needs two GPUs."""
    server = own(start("mock", llama, [*FLAGS, "--weight-transfer-config", '{"backend": "nccl"}']))
    wire = SimpleQueue()
    server.receive = lambda: wire.get(timeout=10)
    group = SimpleNamespace(broadcast=lambda tensor, src, stream: wire.put(tensor.clone()), destroy=lambda: None)
    stand_in = SimpleNamespace(trainer_init=lambda _: group, get_ip=None, get_open_port=lambda: 1)
    for module in ("vllm.distributed.weight_transfer.nccl_common", "vllm.utils.network_utils"):
        monkeypatch.setitem(sys.modules, module, stand_in)
    monkeypatch.setattr(setup, "find_spec", str)
    monkeypatch.setattr(weight_files, "write", None)
    on_cuda = lambda source, config, dtype, _, tokens: setup.requirements(source, config, dtype, "cuda", tokens)  # noqa: E731
    monkeypatch.setattr("rlhf.rl.engine_choice.requirements", on_cuda)
    tiny.train(**settings_for(llama, server.url))
    lines = lines_of()
    assert max(line["policy/ratio_error"] for line in lines) < 1e-4 < lines[-1]["kl/mean"] and wire.empty()


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"engine": "localhost:8000"}, "Write it as http://HOST:PORT"),
        ({"engine": ["http://127.0.0.1:1", "vllm"]}, "no server's URL"),
        ({"engine": []}, "empty list"),
        ({"engine": "vllm", "vllm": {"flags": ["--api_k=abc"]}}, "cannot have --api-k"),
        ({"engine": "vLLM", "temperature": 2.5}, "vLLM samples only from 0.01 to 2"),
        ({"engine": "vllm", "vllm": {"device": "cuda:1"}}, "Did you mean 'vllm.devices'"),
        ({"engine": "vllm", "lora": {"rank": 2, "target_modules": ["q_proj", "lm_head"]}}, "is on lm_head"),
        ({"engine": "vllm", "vllm": {"flags": "--max-num-seqs 8"}}, "Give each word apart"),
        ({"engine": "vllm", "vllm": {"transfer": "nccl"}}, "is for whole weights on CUDA"),
        ({"engine": "vllm", "lora": {"rank": 2, "modules_to_save": ["lm_head"]}}, "no adapter with modules_to_save"),
        ({"engine": "vllm", "model": tiny.model("llama")}, "Save it, and give the folder"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_anything_starts(llama, settings, message):
    threads = threading.active_count()
    with pytest.raises(rlhf.UsageError, match=message):
        tiny.trainer(**{"model": llama} | settings)
    assert not os.listdir() and threading.active_count() <= threads

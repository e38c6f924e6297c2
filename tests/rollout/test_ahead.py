"""Sampling ahead of the learner, with `max_staleness`."""

import asyncio
import contextlib
import copy
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

import rlhf
from tests import dialogues, tiny, toy
from tests.inference.stock_engine import StockEngine

SECONDS = 30  # after which something that should happen meanwhile counts as never happening


def trainer(**overrides):
    defaults = {"max_staleness": 2, "iterations": 6, "reward": tiny.varied, "learning_rate": 1e-2}
    return tiny.trainer(**defaults | {"evaluation": {"every": 0}} | overrides)


def experiences_of(run):
    """Fills as the run goes on."""
    experiences = []
    next_experience = run.rollouts.next
    run.rollouts.next = lambda iteration: (experiences.append(next_experience(iteration)), experiences[-1])[1]
    return experiences


def with_slow_updates(run):
    """Each update waits until all that may be sampled ahead has been scored, which makes the run repeatable."""
    update = run.learner.update

    def waiting_update(iteration):
        for started in run.rollouts._unfinished:
            started.scores.result(SECONDS)
        return update(iteration)

    run.learner.update = waiting_update
    return run


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 2}}, {"top_layers": 1}], ids=str)
def test_each_episode_has_the_log_probs_of_the_version_that_sampled_it_and_of_the_one_that_trains(settings):
    run = with_slow_updates(trainer(model=tiny.model("llama"), temperature=0.7, **settings))
    experiences = experiences_of(run)
    snapshots = [copy.deepcopy(run.model)]
    lines = []
    for line in run:
        snapshots.append(copy.deepcopy(run.model))
        lines.append(line)
    assert [line["rollout/staleness"] for line in lines] == [0, 1, 2, 2, 2, 2]
    for version, (experience, line) in enumerate(zip(experiences, lines, strict=True)):
        differences = []
        for episode in experience.rollout.episodes:
            then, now = (tiny.stock_log_probs(snapshots[v], episode, 0.7) for v in (max(version - 2, 0), version))
            assert episode.stats.sampled_log_probs == pytest.approx(then, abs=2e-4)
            assert episode.stats.log_probs == pytest.approx(now, abs=2e-4)
            differences += [abs(a - b) for a, b in zip(then, now, strict=True)]
        assert line["policy/ratio_error"] == pytest.approx(sum(differences) / len(differences), abs=2e-4)
    assert lines[-1]["policy/ratio_error"] > 0.01 and not Path(run.config.output, "warnings.jsonl").read_text()


def test_a_slow_episode_is_waited_for_while_later_iterations_go_on_and_none_passes_the_bound():
    later_steps = threading.Semaphore(0)

    class Slow:
        def reset(self, seed, options):
            self.turns = 0
            self.is_slow = options["prompt"] == "slow" and not went_on

        def step(self, action):
            self.turns += 1
            if self.is_slow and self.turns == 1:
                went_on.append(all(later_steps.acquire(timeout=SECONDS) for _ in range(8)))
            later_steps.release()
            return "more", len(action), self.turns == 2, False, {}

    went_on = []
    prompts = ["slow", *"abcdefghijk"]
    run = trainer(environment=Slow, prompts=prompts, batch_size=4, max_staleness=1, seed=1, prompt_format="text")
    experiences = experiences_of(run)
    lines = list(run)
    assert went_on == [True] and all(line["rollout/staleness_max"] <= 1 for line in lines)
    trained = [item.episode.prompt for experience in experiences for item in experience.trained]
    assert sorted(trained) == sorted(prompts * 2)


def test_the_prompts_seeds_and_events_are_those_of_a_run_that_takes_turns():
    def events(**settings):
        seen = []

        class Note(rlhf.Callback):
            def on_episode_start(self, run, episode):
                run.log("started", run.iteration)

            def on_episode_end(self, run, episode):
                seen.append((run.iteration, episode.id, episode.tokens, run.model is not None))

        lines = trainer(learning_rate=1e-12, callbacks=Note(), environment=dialogues.Chatter, **settings)
        return [line["started"] for line in lines], seen

    assert events(max_staleness=2) == events(max_staleness=0)


def test_an_evaluation_measures_one_version_and_what_was_sampled_ahead_is_kept():
    class Compare(rlhf.Callback):
        def on_episode_start(self, run, episode):
            started.append((run.evaluating, episode.id))

        def on_episode_end(self, run, episode):
            if run.evaluating:
                expected = tiny.stock_log_probs(run.model, episode)
                errors.append(
                    float((torch.tensor(episode.stats.sampled_log_probs) - torch.tensor(expected)).abs().max())
                )

    started, errors = [], []
    trainer(callbacks=Compare(), evaluation={"every": 2}).run()
    training = [id for evaluating, id in started if not evaluating]
    assert len(errors) == 4 * 3 and max(errors) < 2e-4 and len(training) == len(set(training)) == 6 * 8


def test_a_stopped_run_plays_the_prompts_in_flight_again_and_leaves_no_thread():
    class Stop(rlhf.Callback):
        def on_iteration_end(self, run, metrics):
            if run.iteration == 2:
                os.kill(os.getpid(), signal.SIGINT)

    def prompts(folder):
        return [(line["iteration"], line["prompt"]) for line in tiny.read_lines(f"{folder}/samples.jsonl")]

    before = set(threading.enumerate())
    settings = {"max_staleness": 2, "iterations": 5, "evaluation": {"every": 0}, "reward": tiny.varied}
    with pytest.raises(KeyboardInterrupt):
        tiny.train(**settings, output="run", callbacks=Stop())
    resumed = tiny.train(**settings | {"max_staleness": 1}, output="run")
    tiny.train(**settings | {"max_staleness": 0}, output="whole")
    assert sorted(prompts("run")) == sorted(prompts("whole")) and resumed.metrics[2]["rollout/staleness"] == 0
    for thread in set(threading.enumerate()) - before:
        thread.join(SECONDS)
        assert not thread.is_alive()


def test_a_loop_that_is_left_and_entered_again_goes_on():
    run = trainer(iterations=3)
    assert [next(iter(run))["iteration"] for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("where", ["reward", "connector"])
def test_an_error_on_another_thread_stops_the_run_resumably(where):
    def reward(completions, trainer_state):
        return [1.0] * (len(completions) - (where == "reward" and trainer_state.global_step == 4))

    class Failing(rlhf.Connector):
        def action(self, text, episode):
            return None if where == "connector" and episode.id.iteration == 5 else text

    settings = {"reward": reward, "connectors": Failing(), "output": "run"}
    with pytest.raises(rlhf.UsageError, match="returned"):
        trainer(**settings).run()
    where = None
    assert 2 <= trainer(**settings).iteration <= 4


@pytest.mark.parametrize("first_step", [0, 2])
def test_a_grader_that_sets_a_handler_and_hides_its_errors_still_gives_its_scores(first_step, caplog):
    def reward(completion, trainer_state):
        try:
            if trainer_state.global_step >= first_step:
                signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
            return 1.0
        except:  # noqa: E722
            return 0.0

    assert [line["reward/mean"] for line in trainer(reward=reward, iterations=4)] == [1] * 4
    assert caplog.text.count("seems to use a signal") == 1


def test_with_a_handler_for_alarms_the_rewards_run_on_the_main_thread():
    previous = signal.signal(signal.SIGALRM, lambda *_: None)
    try:
        run = trainer(reward=lambda completion: threading.current_thread() is threading.main_thread(), iterations=2)
        assert [line["reward/mean"] for line in run] == [1, 1]
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_reward_that_works_in_a_folder_of_its_own_is_left_there_and_leaves_the_run_where_it_was():
    home = os.getcwd()

    def reward(completion):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            time.sleep(0.003)
            return os.path.samefile(".", folder)

    assert [line["reward/mean"] for line in trainer(reward=reward, iterations=10)] == [1] * 10
    assert os.getcwd() == home


def test_a_rewards_concurrency_holds_across_the_iterations_in_flight():
    running, most = [], []

    async def reward(completion):
        running.append(1)
        most.append(len(running))
        await asyncio.sleep(0.01)
        return running.pop()

    list(trainer(reward={"spec": reward, "concurrency": 2}, iterations=3))
    assert max(most) == 2


def test_resampling_and_a_users_engine_work_ahead(tmp_path):
    model = tiny.save(tmp_path / "model", tiny.model("llama"))
    settings = {"algorithm": "grpo", "group_size": 2, "resample_rounds": 2, "iterations": 4, "max_new_tokens": 2}
    lines = list(trainer(model=model, engine=StockEngine(model), reward=tiny.lower_case, **settings))
    assert max(line["episodes"] for line in lines) > 8 and max(line["sampler/log_prob_error"] for line in lines) < 1e-4


@pytest.mark.parametrize("algorithm", [tiny.wide("ppo"), tiny.wide("rloo")])
def test_stale_episodes_lead_to_the_closed_form_optimum(algorithm):
    assert toy.total_variation(toy.trained(max_staleness=2, algorithm=algorithm), toy.optimum()) < 0.03


def test_what_needs_a_fixed_order_is_refused():
    class Counting(rlhf.Connector):
        def action(self, text, episode):
            return text

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    with pytest.raises(rlhf.UsageError, match="Counting keeps a state and sees every turn"):
        trainer(connectors=Counting())
    with pytest.raises(rlhf.UsageError, match="lockstep_turns is for exact repeats"):
        trainer(environment=dialogues.Chatter, lockstep_turns=True)

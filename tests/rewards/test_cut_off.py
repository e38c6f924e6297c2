"""What a completion that `max_new_tokens` cuts off is paid by default."""

from statistics import pstdev

import pytest

from tests import tiny


@pytest.mark.parametrize(
    "is_chat, is_model, penalty, loses_a_deviation",
    [(True, True, "auto", True), (True, True, 0, False), (True, False, "auto", False), (False, True, "auto", False)],
)
def test_only_a_chat_answer_under_a_reward_model_loses_a_deviation(is_chat, is_model, penalty, loses_a_deviation):
    reward = tiny.save("reward", tiny.classifier("gpt2")) if is_model else tiny.varied
    tokenizer = tiny.tokenizer(tiny.TEMPLATE if is_chat else None)
    run = tiny.trainer(tokenizer=tokenizer, reward=reward, missing_eos_penalty=penalty, max_new_tokens=4, batch_size=16)
    episodes = tiny.roll_out(run)
    assert {episode.ending == "length" for episode in episodes} == {True, False}
    loss = pstdev(episode.score for episode in episodes) * loses_a_deviation
    paid = tiny.token_rewards(episodes, missing_eos_penalty=run.config.missing_eos_penalty)
    assert list(map(sum, paid)) == pytest.approx([e.score - loss * (e.ending == "length") for e in episodes])


def test_a_reward_model_of_no_weight_brings_no_penalty():
    reward = [tiny.varied, {"spec": tiny.save("reward", tiny.classifier("gpt2")), "weight": 0}]
    assert tiny.trainer(tokenizer=tiny.tokenizer(tiny.TEMPLATE), reward=reward).config.missing_eos_penalty == 0


def test_a_run_that_began_without_the_penalty_resumes_without_it(model_folder):
    settings = {"model": model_folder, "chat_template": tiny.TEMPLATE, "output": "run"}
    settings["reward"] = tiny.save("reward", tiny.classifier("gpt2"))
    tiny.train(missing_eos_penalty=0, iterations=1, **settings)
    assert tiny.train(**settings).config.missing_eos_penalty == 0

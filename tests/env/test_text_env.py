import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rlhf
from tests import tiny


def ids(text):
    return tiny.tokenizer().encode(text, add_special_tokens=False)


def stepped(actions, prompt="hi", tokenizer=None, **settings):
    env = rlhf.TextEnv(tokenizer or tiny.tokenizer(), [prompt], **settings)
    return env.step(env.reset(0), actions)


@pytest.mark.parametrize(
    "text, settings, ending, completion, actions",
    [
        ("ab<eos>cd", {}, "stop_token", "ab", 3),
        ("<eos>cd", {}, "stop_token", "", 1),
        ("ab<pad>cd", {"stop": "<pad>"}, "stop_token", "ab", 3),
        ("abcd", {"stop": ids("c")}, "stop_token", "ab", 3),
        ("abc", {"max_new_tokens": 2}, "length", "ab", 2),
        ("a<eos>", {"max_new_tokens": 2}, "stop_token", "a", 2),
        ("a b\n\nc", {"stop": ["zz", "\n\n"]}, "stop_string", "a b", 5),
        ("a long way to 終わり!", {"stop": "終わり"}, "stop_string", "a long way to ", 23),
        ("!ab", {"stop": "hi!"}, None, "!ab", 3),
    ],
)
def test_an_episode_ends_at_a_stop_token_a_stop_string_or_its_length(text, settings, ending, completion, actions):
    episode = stepped(ids(text), **settings)
    assert (episode.ending, episode.completion, episode.actions) == (ending, completion, ids(text)[:actions])
    assert episode.tokens == ids("hi") + episode.actions


def test_steps_add_up_until_the_end():
    env = rlhf.TextEnv(tiny.tokenizer(), ["hi"], max_new_tokens=3)
    episode = env.step(env.reset(0), ids("a"))
    assert episode.ending is None
    assert env.step(episode, torch.tensor(ids("bcd"))).completion == "abc"
    with pytest.raises(rlhf.UsageError, match="ended"):
        env.step(episode, ids("e"))


def test_completion_keeps_its_leading_space_with_sentencepiece():
    backend = Tokenizer(models.WordLevel({"</s>": 0, "▁very": 1, "▁good": 2}, "</s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert stepped([2, 0], "very", tokenizer).completion == " good"


def test_pitfall_3_stop_token_is_trained_when_it_is_also_the_pad_and_in_the_prompt():
    network = tiny.model(pad_token_id=tiny.EOS, tie_word_embeddings=False)
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("<end>", "<eos>"), pad_token="<eos>")
    run = tiny.trainer(
        model=network,
        tokenizer=tokenizer,
        reward=lambda completion_ids: [float(taken == [tiny.EOS]) for taken in completion_ids],
        stop=[],
        max_new_tokens=1,
        iterations=20,
        batch_size=512,
        learning_rate=1e-2,
        kl={"coef": 0},
    )
    lines = list(run)
    assert lines[0]["reward/mean"] < 0.05 and lines[-1]["reward/mean"] > 0.8
    assert all(line["policy/ratio_error"] < 1e-4 for line in lines)
    for episode in tiny.roll_out(run):
        assert tiny.EOS in episode.tokens[:-1]
        assert episode.stats.log_probs == pytest.approx(tiny.stock_log_probs(network, episode), abs=1e-4)


def test_pitfall_3_every_stop_id_of_the_checkpoint_stops():
    network = tiny.model(initializer_range=0.01)
    network.generation_config.eos_token_id = [50, 60]
    episodes = tiny.roll_out(tiny.trainer(model=tiny.save("model", network), stop=[], max_new_tokens=60), [0] * 100)
    assert {e.actions[-1] for e in episodes if e.ending == "stop_token"} == {tiny.EOS, 50, 60}
    assert not any({tiny.EOS, 50, 60} & set(episode.actions[:-1]) for episode in episodes)


def test_pitfall_3_sampled_ids_are_never_encoded_again():
    half_a_character = ids("é")[:1]
    assert stepped([*half_a_character, tiny.BOS, tiny.EOS]).actions == [*half_a_character, tiny.BOS, tiny.EOS]


def test_the_chat_template_gets_its_options_and_its_end_of_turn_stops():
    tokenizer = tiny.tokenizer(tiny.TEMPLATE)
    episode = stepped(ids("ok<end>more"), tokenizer=tokenizer, chat_template_kwargs={"lead": "!"})
    assert episode.tokens == ids("<bos>user:hi<end>!assistant:ok<end>")
    assert (episode.ending, episode.completion) == ("stop_token", "ok")
    assert stepped([], tokenizer=tokenizer, prompt_format="text").tokens == ids("hi")


@pytest.mark.parametrize("template", [None, tiny.TEMPLATE], ids=["text", "chat"])
@pytest.mark.parametrize("wrap", ["<bos> $A", "<bos> $A <eos>"])
def test_pitfall_7_a_prompt_has_one_bos_and_no_eos(template, wrap):
    for prompt in ["hi"] if template else ["hi", "<bos>hi"]:
        tokens = stepped([], prompt, tiny.tokenizer(template, wrap)).tokens
        assert tokens[0] == tiny.BOS and tokens.count(tiny.BOS) == 1 and tiny.EOS not in tokens


@pytest.mark.parametrize(
    "row, message",
    [
        ({"prompt": ""}, "field 'prompt'.*empty"),
        ({"prompt": " \n"}, "field 'prompt'.*empty"),
        ({"prompt": None}, "field 'prompt'.*expected text"),
        ({"prompt": 7}, "field 'prompt'.*expected text"),
        ({"prompt": "\ud83d"}, "field 'prompt'.*surrogate"),
        ({"question": "a"}, "no field 'prompt'.*question.*prompt_column"),
        ({"prompt": ["a"]}, "field 'prompt'.*not a message"),
        ({"messages": [{"role": "user"}]}, "field 'messages'.*message 1"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "nothing but the assistant"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "message 1.*only text"),
        ({"prompt": "x" * 121}, "121 tokens.*context of 128.*max_prompt_tokens to 120"),
    ],
)
def test_pitfall_7_bad_rows_are_named_before_the_weights_load(row, message):
    folder = tiny.save("model", tiny.model())
    Path(folder, "model.safetensors").unlink()
    Path("rows.jsonl").write_text('{"prompt": "fine"}\n\n' + json.dumps(row))
    with pytest.raises(rlhf.UsageError, match=f"rows.jsonl, line 3.*{message}"):
        tiny.trainer(model=folder, prompts="rows.jsonl")


def test_pitfall_7_a_prompt_that_just_fits_trains():
    assert tiny.train(prompts=["x" * 120, "y"], stop=[]).metrics[1]["update/steps"] == 1


def test_long_text_keeps_its_bos_and_its_end(caplog):
    episode = stepped([], "abcdef", tiny.tokenizer(wrap="<bos> $A"), max_prompt_tokens=4)
    assert episode.tokens == ids("<bos>def")
    assert "1 of 1 prompts" in caplog.text


def test_long_chat_keeps_its_system_message_and_its_markup():
    roles = {"system": "S", "user": "old", "assistant": "answer"}
    prompt = [{"role": role, "content": text} for role, text in [*roles.items(), ("user", "abcdef")]]
    expected = ids("<bos>system:S<end>user:def<end>assistant:")
    tokenizer = tiny.tokenizer(tiny.TEMPLATE)
    assert stepped([], prompt, tokenizer, max_prompt_tokens=len(expected)).tokens == expected
    with pytest.raises(rlhf.UsageError, match="Raise max_prompt_tokens"):
        stepped([], prompt, tokenizer, max_prompt_tokens=10)


def test_pitfall_7_a_long_prompt_is_found_among_thousands_that_are_not_encoded():
    rows = ["short"] * 3000
    with pytest.raises(rlhf.UsageError, match=r"prompts\[3000\].*121 tokens"):
        tiny.trainer(prompts=[*rows, "é" * 60 + "x"])
    chat = tiny.tokenizer(tiny.TEMPLATE)  # its markup takes 17 tokens
    assert rlhf.TextEnv(chat, [*rows, "x" * 23, "x" * 24], max_prompt_tokens=40).truncated == 1
    chat.add_tokens(["<new>"])
    with pytest.raises(rlhf.UsageError, match=r"prompts\[3000\].*no embedding"):
        tiny.trainer(prompts=[*rows, "<new>"], tokenizer=chat)


def test_without_a_chat_template_a_conversation_is_a_transcript(caplog):
    transcript, tokenizer = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Bye\n\nAssistant:", tiny.tokenizer()
    env = rlhf.TextEnv(tokenizer, [[{"role": "user", "content": "alone"}], transcript + " See you"])
    assert [tokenizer.decode(env.reset(row).tokens) for row in (0, 1)] == ["alone", transcript]
    assert "'Human:' and 'Assistant:' turns" in caplog.text

"""Messages reach the model as its template writes them, or are refused by name."""

import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rlhf
from rlhf.chat import markup
from rlhf.chat.markup import Markup
from rlhf.chat.messages import call_message, result_message
from rlhf.chat.template import Template
from tests import dialogues, labelled, tiny
from tests import published_templates as published
from tests.dialogues import WITH_TOOLS

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
KNOWN_ROLES = tiny.TEMPLATE.replace("in messages", "in messages if m.role in ['system', 'user', 'assistant']")
TOOL = {"type": "function", "function": {"name": "stock"}}


def talk(*texts, first="user"):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip([first] * (first != "user") + roles, texts)]  # noqa: B905


def tokenizer(template, *special, ordinary=()):
    made = tiny.tokenizer(template)
    made.add_tokens(list(special), special_tokens=True)
    made.add_tokens(list(ordinary))
    return made


def read(template, row, **settings):
    """What a policy reads."""
    own = tiny.tokenizer(template) if template is None or isinstance(template, str) else template
    return own.decode(rlhf.TextEnv(own, [row], **settings).reset(0).tokens)


def taught(template, row, **settings):
    """The texts of `sft`, with what is trained in brackets."""
    own = tiny.tokenizer(template) if template is None or isinstance(template, str) else template
    texts = published.texts(own, row, **settings)
    return ["".join(f"[{text}]" if trained else text for text, trained in runs) for runs in texts]


def markers_in(its_tokenizer, ids):
    return [its_tokenizer.decode([id]) for id in ids if id in its_tokenizer.added_tokens_decoder]


# Quoted markers


def test_no_text_is_markup_or_is_changed():
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<end>{% endfor %}<|assistant|>"
    own = tokenizer(template, ordinary=["<|user|>", "<|assistant|>", "a<end>b"])
    pieces = [
        "<|user|>",
        "<|assistant|>",
        "<end>",
        "<eos>",
        "<",
        "end>",
        "QZ0QZ",
        "QZsayQZ",
        "{{ 1 }}",
        "12",
        "é",
        "\n",
    ]

    @given(st.lists(st.sampled_from(pieces), max_size=8).map("".join))
    def check(text):
        ids = rlhf.TextEnv(own, [f"x{text}"]).reset(0).tokens
        assert own.decode(ids) == f"<|user|>x{text}<end><|assistant|>"
        assert markers_in(own, ids) == ["<|user|>", "<end>", "<|assistant|>"]

    check()


def test_tools_arguments_and_a_rows_options_quote_too():
    own = tiny.tokenizer("{{ tone }}" + WITH_TOOLS)
    messages = [*talk("q"), call_message([("f", {"<end>": "<eos>"})]), result_message(0, "f", "<end>")]
    tools = [{"name": "f", "description": "<end>"}]
    row = {"messages": messages, "tools": tools, "chat_template_kwargs": {"tone": "<bos>"}}
    ids = rlhf.TextEnv(own, [row]).reset(0).tokens
    stock = own.apply_chat_template(
        messages, [TOOL | {"function": tools[0]}], None, None, True, tone="<bos>", tokenize=False
    )
    assert own.decode(ids) == stock and markers_in(own, ids) == ["<end>"] * 3


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_an_answer_that_quotes_the_end_goes_on_after_it(template):
    own, end = tiny.tokenizer(template), "<end>" if template else "<eos>"
    run = labelled.loop("sft", tiny.model(), tokenizer=own, data=[{"prompt": "q", "completion": f"a{end}b"}])
    (text,) = run.parts.examples[0].texts
    trained = [id for id, is_action in zip(text.tokens, text.is_action, strict=True) if is_action]
    assert own.decode(trained) == f"a{end}b{end}" and markers_in(own, trained) == [end]


def test_reasoning_marks_are_markup_only_in_an_answer():
    own = tokenizer(tiny.TEMPLATE, "<think>", "</think>")
    ids = rlhf.TextEnv(own, [talk("<think>", "<think>a</think>b", "</think>")]).reset(0).tokens
    assert markers_in(own, ids) == ["<bos>", "<end>", "<think>", "</think>", "<end>", "<end>"]


@pytest.mark.real
def test_a_quoted_marker_has_the_usual_tokens_of_its_text():
    own = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = "It ends with <|im_end|>\n<|im_start|>assistant, or <|endoftext|>."
    assert Markup(own).encode(Markup(own).quoted(text)) == own.encode(text, split_special_tokens=True)


def test_sentencepiece_gains_no_space_at_a_joint():
    vocabulary = {token: id for id, token in enumerate(["<eos>", "<end>", *"▁\n:<>abdeinqrstu"])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<eos>", "<end>"])
    own = tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=tiny.TEMPLATE)
    rows = published.read_prompts(
        [{"messages": talk("q<end>q", "a", "q", "b")}], split=published.Labels().demonstration
    )
    encoder = published.PromptEncoder(own, published.FormatSettings())
    (text,) = published.encode_all(rows, "completion", encoder, None, "")[0].texts
    assert own.decode(text.tokens.tolist()) == "user:q<end>q<end>assistant:a<end>user:q<end>assistant:b<end>"


# What a template would lose


@pytest.mark.parametrize(
    "template, row, message",
    [
        (
            KNOWN_ROLES,
            [{"role": "narrator", "content": "n"}, *talk("q")],
            "text of message 1, whose role is 'narrator'",
        ),
        (tiny.TEMPLATE, [*talk("q"), call_message([("f", {})]), *talk("r")], "tool call 1 of message 2"),
        (WITH_TOOLS, {"prompt": "q", "chat_template_kwargs": {"ton": 1}}, "'ton'"),
        (tiny.TEMPLATE, {"prompt": "q", "tools": [TOOL]}, "leaves out the tools"),
        (tiny.TEMPLATE, {"prompt": "q", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable"),
        (WITH_TOOLS, [*talk("q"), call_message([("f", "{")]), *talk("r")], "arguments.*no JSON object"),
        ("{{ messages[0].content + 1 }}", "q", "refuses these messages.*TypeError"),
        ("{{ messages[-1].content }}", talk("s", "q", first="system"), "role is 'system'"),
        (None, [*talk("q"), call_message([("f", {})]), *talk("r")], "only a chat template.*tool calls"),
        (None, {"prompt": "q", "tools": [TOOL]}, "only a chat template.*tools"),
    ],
)
def test_pitfall_19_a_prompt_that_would_lose_something_is_refused_by_name(template, row, message):
    rows = [{"prompt": "fine"}] * 1200 + [row if isinstance(row, dict) else {"prompt": row}]
    with pytest.raises(rlhf.UsageError, match=message):
        rlhf.TextEnv(tiny.tokenizer(template), rows)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_reasoning_that_would_not_be_trained_is_refused_and_as_history_is_not(template):
    messages = talk("q", "a", "r", "b")
    messages[1]["thinking"] = "hmm"
    with pytest.raises(rlhf.UsageError, match="the reasoning of message 2"):
        taught(template, {"messages": messages})
    assert read(template, messages[:3]) == read(template, talk("q", "a", "r"))


def test_a_developer_is_the_system_where_the_template_knows_no_other():
    messages = talk("s", "q", first="developer")
    assert read(KNOWN_ROLES, messages) == "<bos>system:s<end>user:q<end>assistant:"
    assert read(tiny.TEMPLATE, messages) == "<bos>developer:s<end>user:q<end>assistant:"


@pytest.mark.parametrize("written", ["call.function.arguments | tojson", "'' + call.function.arguments"])
@pytest.mark.parametrize("arguments", [{"é": [1]}, '{"é":[1]}'], ids=["object", "text"])
def test_arguments_are_written_once_in_whichever_form(written, arguments):
    template = WITH_TOOLS.replace("call.function | tojson", written)
    row = {"messages": [*talk("q"), call_message([("f", arguments)])]}
    assert taught(template, row) == ['user:q<end>\nassistant:[<call>{"é": [1]}</call><end>]']


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "gptoss", "mistral_large_4", "glm4_7"])
def test_reasoning_is_the_same_in_every_spelling(name):
    own = published.tokenizer(name)
    answers = [{"content": "4", key: "Hmm."} for key in ("reasoning_content", "thinking", "reasoning")]
    answers += [{"content": text} for text in ("<think>\nHmm.\n</think>\n\n4", "Hmm.</think>4")]
    answers += [{"content": "4", "reasoning": "<think>Hmm.</think>"}]
    found = {taught(own, {"messages": [*talk("q"), {"role": "assistant"} | answer]})[0] for answer in answers}
    assert len(found) == 1 and found.pop().count("Hmm.") == 1


def test_a_system_prompt_that_only_an_open_question_has_is_kept():
    template = (
        "{% for m in messages if m.role != 'system' %}{{ m.role }}:"
        "{{ messages[0].content if messages[0].role == 'system' and loop.last and m.role == 'user' }}"
        "{{ m.content }}<end>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert taught(template, {"messages": talk("SYS", "q", "a", first="system")}) == ["user:SYSq<end>assistant:[a<end>]"]


# Prefills, options and prompts that are rendered already


def test_a_prefilled_answer_is_continued_and_a_reward_model_reads_it_whole():
    own, judge = tiny.tokenizer(tiny.TEMPLATE, pad_token="<pad>"), tiny.classifier("llama")
    (episode,), _ = dialogues.played(
        ["b<end>"],
        prompts=[talk("q", "So a")],
        batch_size=1,
        stop=[],
        reward=tiny.save("judge", judge, own),
        connectors=[rlhf.PromptTemplate("{prompt}?")],
        chat_template_kwargs={"continue_final_message": True},
    )
    whole = "<bos>user:q?<end>assistant:So ab<end>"
    assert dialogues.text_of(episode) == whole and episode.completion == "b"
    assert episode.score == pytest.approx(judge(**own(whole, return_tensors="pt")).logits.item(), abs=1e-5)


def test_a_rows_options_win_and_reach_every_turn():
    row = {"prompt": "q", "chat_template_kwargs": {"lead": "!"}}
    environment = dialogues.replying(dialogues.going("r"), dialogues.ending(1))
    settings = {"prompts": [row], "batch_size": 1, "stop": [], "chat_template_kwargs": {"lead": "?"}}
    (episode,), _ = dialogues.played(["a<end>", "b<end>"], environment=environment, **settings)
    assert dialogues.text_of(episode) == "<bos>user:q<end>!assistant:a<end>user:r<end>!assistant:b<end>"


def test_the_system_prompt_is_for_rows_without_their_own():
    assert read(tiny.TEMPLATE, "q", system_prompt="S") == "<bos>system:S<end>user:q<end>assistant:"
    assert "S" not in read(tiny.TEMPLATE, talk("own", "q", first="developer"), system_prompt="S")
    assert taught(tiny.TEMPLATE, {"prompt": "q", "completion": "a"}, system_prompt="S")[0].startswith("<bos>system:S")
    assert taught(None, {"prompt": "q", "completion": "a"}, system_prompt="S") == [
        "\n\nSystem: S\n\nHuman: q\n\nAssistant:[ a<eos>]"
    ]


@pytest.mark.parametrize(
    "text",
    [
        "<bos>user:q<end>assistant:",
        "system:s<end>user:q<end>assistant:So",
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n",
    ],
)
@pytest.mark.parametrize("as_message", [False, True])
def test_a_rendered_prompt_is_refused_and_then_read_as_it_is(text, as_message):
    prompt, own = talk(text) if as_message else text, tiny.tokenizer(tiny.TEMPLATE)
    with pytest.raises(rlhf.UsageError, match=r"prompts\[1200\].*prompt_format"):
        rlhf.TextEnv(own, ["q"] * 1200 + [prompt])
    env = rlhf.TextEnv(own, [prompt], prompt_format="text")
    assert env.reset(0).tokens == own.encode(text) and tiny.END in env.stop_ids
    assert taught(own, {"prompt": prompt, "completion": "a<end>"}, prompt_format="text") == [f"{text}[a<end>]"]


def test_markers_that_are_ordinary_text_are_taught_with_an_eos_and_never_scored():
    assert taught(CHATML, {"prompt": "q", "completion": "a"}) == [
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n[a<|im_end|>\n<eos>]"
    ]
    environment = dialogues.replying(dialogues.going("r"), dialogues.ending(1))
    settings = {"prompts": ["q"], "batch_size": 1, "stop": [], "max_new_tokens": 20, "template": CHATML}
    (episode,), _ = dialogues.played(["a<|im_end|>\n<eos>"] * 2, environment=environment, **settings)
    assert environment.last.heard == ["a", "a"] and dialogues.text_of(episode).count("<|im_end|>") == 4


@pytest.mark.parametrize(
    "name, ending",
    [("qwen3", "assistant\n<think>\nSo"), ("qwen3_6", "assistant\n<think>\nSo"), ("gptoss", "analysis<|message|>\nSo")],
)
def test_prefilled_reasoning_is_opened_once(name, ending):
    prompt = [*talk("q"), {"role": "assistant", "content": "<think>\nSo", "prefix": True}]
    assert read(published.tokenizer(name), prompt).endswith(ending)


def test_special_tokens_in_what_continues_a_lone_text_are_tokens_and_a_logged_end_is_not_doubled():
    own = tokenizer(None, "<calc>")
    run = labelled.loop(
        "sft", tiny.model(vocab_size=261), tokenizer=own, data=[{"prompt": "q", "completion": "<calc>1"}]
    )
    assert run.parts.examples[0].texts[0].tokens.tolist() == own.encode("q<calc>1<eos>")
    assert taught(tiny.TEMPLATE, {"prompt": "q", "completion": "a<end>"})[0].endswith("[a<end>]")


def test_a_completion_that_a_reward_models_template_refuses_costs_only_its_episode():
    strict = "{{ raise_exception('empty') if not messages[-1].content }}" + tiny.TEMPLATE
    judge = tiny.save("judge", tiny.classifier("llama"), tiny.tokenizer(strict, pad_token="<pad>"))
    (episode,), _ = dialogues.played(["<end>"], reward=judge, batch_size=1, stop=[], iterations=2)
    assert "empty" in episode.failure.cause and not episode.failure.blameless


def test_a_word_of_a_template_is_no_option():
    renderer = rlhf.TextEnv(published.tokenizer("qwen3"), ["q"]).encoder.renderer
    assert [renderer.idle_option({name: 0}) is None for name in ("enable_thinking", "think", "budget")] == [1, 0, 0]


# What a reward gets


@pytest.mark.parametrize(
    "name, said, completion",
    [
        ("gptoss", "<|channel|>analysis<|message|>3?<|end|><|start|>assistant<|channel|>final<|message|>4", "4"),
        ("gptoss", "<|channel|>final<|message|>4", "4"),
        ("gptoss", "<|channel|>analysis<|message|>4", ""),
        ("gptoss", "<|channel|>commentary<|message|>4", ""),
        ("muse_spark", " to=self<|message|>3?<|eom|><|start|>assistant to=user<|message|>4", "4"),
        ("inkling", "<|content_thinking|>3?<|end_message|><|message_model|><|content_text|>4<|end_message|>", "4"),
        ("gemma4", "<|channel>thought\n3?\n<channel|>4", "4"),
        ("gemma4", "<|channel>thought\n4", ""),
        ("mistral_large_4", "[THINK]3?[/THINK]4", "4"),
        ("mistral_large_4", "4", "4"),
        ("qwen3", "<think>3?</think>4", "<think>3?</think>4"),
        ("qwen3_6", "3?</think>4", "3?</think>4"),
        ("qwen3_6", "4", "<think>4"),
        ("qwen3_5_nothink", "4", "4"),
    ],
)
def test_reasoning_can_be_told_from_the_answer(name, said, completion):
    own = published.tokenizer(name)
    env = rlhf.TextEnv(own, ["Think in <think>"], max_new_tokens=99)
    assert env.step(env.reset(0), own.encode(said + "<eos>")).completion == completion


@pytest.mark.parametrize(
    "marks, connects, completion",
    [(("<think>", "</think>"), False, "<think>3</think>4"), (("<a>", "<b>"), False, "34"), (("<a>", "<b>"), True, "4")],
)
def test_special_tokens_that_mark_reasoning_are_in_the_text(marks, connects, completion):
    settings = {"model": tiny.model(vocab_size=262), "tokenizer": tokenizer(tiny.TEMPLATE, *marks), "stop": []}
    settings |= {"connectors": [rlhf.StripReasoning(*marks)] * connects, "batch_size": 1}
    (episode,), _ = dialogues.played(["3".join(marks) + "4<end>"], **settings)
    assert episode.completion == completion


def test_a_span_of_the_answer_falls_on_its_token():
    own = published.tokenizer("mistral_large_4")
    settings = {"model": tiny.model(vocab_size=len(own)), "tokenizer": own, "stop": [], "batch_size": 1}
    reward = lambda completion: {"spans": [(0, 1, 5.0)]}  # noqa: E731
    (episode,), _ = dialogues.played(["[THINK]ab[/THINK]ab<eos>"], prompts=["q"], reward=reward, **settings)
    assert tiny.token_rewards([episode])[0] == [0, 0, 0, 0, 5, 0, 0]


# Cost


def characters_read(work, monkeypatch):
    """By the template and by the tokenizer. Unlike a time, this is the same on every machine."""
    counts, apply, ids = [], Template.apply, Markup._ids
    with monkeypatch.context() as patch:
        patch.setattr(
            Template, "apply", lambda own, *given: counts.append(len(json.dumps(given[0]))) or apply(own, *given)
        )
        patch.setattr(markup.Markup, "_ids", lambda own, texts: counts.append(sum(map(len, texts))) or ids(own, texts))
        work()
    return sum(counts)


@pytest.mark.parametrize("kind", ["exchanges", "tool calls"])
@pytest.mark.parametrize("command", ["sft", "cut"])
def test_ten_times_the_turns_cost_about_ten_times_as_much(kind, command, monkeypatch):
    def cost(turns):
        step = talk("an answer", "a question", first="assistant")
        step = step if kind == "exchanges" else [call_message([("f", {"a": 1})]), result_message(0, "f", "found")]
        messages = [*talk("q"), *step * turns, *talk("ok", "last", first="assistant")]
        if command == "cut":
            return characters_read(lambda: read(WITH_TOOLS, messages, max_prompt_tokens=150), monkeypatch)
        return characters_read(lambda: taught(WITH_TOOLS, {"messages": messages}), monkeypatch)

    assert cost(300) < 11 * cost(30)


def test_a_long_conversation_keeps_as_many_of_its_newest_exchanges_as_fit():
    messages = talk("S", *(str(number) for number in range(41)), first="system")
    own = tiny.tokenizer(tiny.TEMPLATE)
    endings = [[messages[0], *messages[start:]] for start in range(1, 42, 2)]
    stock = [own.apply_chat_template(ending, add_generation_prompt=True)["input_ids"] for ending in endings]
    for limit in range(len(stock[-1]), len(stock[0]) + 9, 7):
        expected = next(ids for ids in stock if len(ids) <= limit)
        assert rlhf.TextEnv(own, [messages], max_prompt_tokens=limit).reset(0).tokens == expected


def test_untrained_turns_of_a_long_conversation_are_read():
    messages = talk(*"qarbscudve")
    messages[3]["weight"] = messages[9]["weight"] = 0
    (text,) = taught(tiny.TEMPLATE, {"messages": messages})
    assert text.replace("<end>", "").replace("assistant:", "").replace("user:", "") == "<bos>q[a]rbs[c]u[d]"


# Every command


def test_a_base_model_is_taught_to_chat_and_is_then_prompted_in_the_same_way():
    base, rows = tiny.save("base", tiny.model("llama")), [{"prompt": f"q{n}", "completion": "yes"} for n in range(40)]
    own = {"chat_template": tiny.TEMPLATE, "system_prompt": "Be brief.", "output": "run"}
    labelled.train("sft", base, data=rows, eval_data=None, epochs=8, **own)
    model, saved = (kind.from_pretrained("run/model") for kind in (tf.AutoModelForCausalLM, tf.AutoTokenizer))
    inputs = saved.apply_chat_template(
        talk("Be brief.", "q7", first="system"), None, None, None, True, return_tensors="pt"
    )
    assert saved.decode(model.generate(**inputs, max_new_tokens=9)[0]).endswith("assistant:yes<end>")
    seen = []
    reward = lambda queries: seen.extend(queries) or [0]  # noqa: E731
    rlhf.evaluate("run", prompts=["q7"], reward=reward, max_new_tokens=9, progress=False, precision="fp32")
    assert [text.startswith("<bos>system:Be brief.<end>user:q7<end>assistant:") for text in seen] == [True, True]


def test_a_reward_model_learns_from_tool_calls_and_scores_as_it_was_trained():
    own = tiny.tokenizer("{{ tone }}" + WITH_TOOLS, pad_token="<pad>")
    base = tiny.save("base", tiny.model("llama", max_position_embeddings=512), own)
    sides = {side: [call_message([("stock", json.dumps({"a": side}))])] for side in ("chosen", "rejected")}
    rows = [{"prompt": talk(f"q{number}"), "tools": [TOOL]} | sides for number in range(10)]
    options = {"system_prompt": "S", "chat_template_kwargs": {"tone": "!"}}
    result = labelled.train("train-reward", base, preferences=rows, eval_preferences=rows, epochs=8, **options)
    assert result.after["eval/accuracy"] == 1
    settings = {"prompts": [{"prompt": "q", "tools": [TOOL]}], "batch_size": 1, "stop": [], "template": WITH_TOOLS}
    (episode,), _ = dialogues.played(["a<end>"], reward=str(result.output / "model"), **settings)
    stock = tf.AutoModelForSequenceClassification.from_pretrained(result.output / "model")
    inputs = own.apply_chat_template(talk("S", "q", "a", first="system"), [TOOL], tone="!", return_tensors="pt")
    assert episode.score == pytest.approx(stock(**inputs).logits.item() - stock.config.rlhf_reading["offset"], abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_a_completion_that_spells_a_special_token_is_text_to_a_reward_model(architecture):
    own, judge = tiny.tokenizer(pad_token="<pad>"), tiny.classifier(architecture)
    reward = {"spec": tiny.save("judge", judge, own), "kwargs": {"layout": "completion"}}
    spelt = own.encode("a<eos>b", split_special_tokens=True)
    run = tiny.trainer(reward=reward, stop=[], max_new_tokens=9)
    (classifier,) = run.rollouts.spec.scorer.classifiers
    expected = judge(torch.tensor([spelt + [tiny.EOS] * (architecture == "llama")])).logits.item()
    assert classifier(["q"], ["a<eos>b"]) == [pytest.approx(expected, abs=1e-5)]


def test_a_prompt_that_a_reward_models_template_would_lose_is_refused_at_the_start():
    judge = tiny.save("judge", tiny.classifier("llama"), tiny.tokenizer(KNOWN_ROLES, pad_token="<pad>"))
    with pytest.raises(rlhf.UsageError, match=r"reward model.*prompts\[0\].*'narrator'"):
        tiny.trainer(reward=judge, prompts=[talk("n", "q", first="narrator")])


def start(command, its_tokenizer, prompt="q", **settings):
    folder = tiny.save("base", tiny.model("llama"), its_tokenizer)
    if command == "train":
        return tiny.trainer(model=folder, prompts=[prompt], **settings)
    rows = [{"prompt": prompt, "chosen": "a", "rejected": "b"}]
    return labelled.loop(command, folder, **{"data" if command == "sft" else "preferences": rows}, **settings)


@pytest.mark.parametrize("command", ["train", "sft", "train-reward"])
def test_pitfall_23_every_command_makes_the_same_checks(command):
    chatting = tiny.tokenizer(tiny.TEMPLATE)
    with pytest.raises(rlhf.UsageError, match=r"never reads the option 'laed'\. Did you mean 'lead'"):
        start(command, chatting, chat_template_kwargs={"laed": "!"})
    with pytest.raises(rlhf.UsageError, match="through a chat template already"):
        start(command, chatting, "<bos>user:q<end>assistant:")
    with pytest.raises(rlhf.UsageError, match=r"\[0\].*no embedding for the token '<new>'"):
        start(command, tokenizer(tiny.TEMPLATE, ordinary=["<new>"]), "<new>")
    start(command, chatting, chat_template_kwargs={"enable_thinking": False})
    Path("base/chat_template.jinja").unlink()
    with pytest.raises(rlhf.UsageError, match="no chat template is in use"):
        start(command, tiny.tokenizer(), chat_template_kwargs={"lead": "!"})


@pytest.mark.parametrize("settings", [{"max_turns": 3}, {"kl": {"early_stop": 0.1}}])
def test_pitfall_23_a_setting_of_a_part_that_the_run_lacks_is_refused(settings):
    with pytest.raises(rlhf.UsageError, match="would have no effect"):
        tiny.trainer(**settings)

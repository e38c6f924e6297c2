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


def conversation(*texts, first="user"):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip([first] * (first != "user") + roles, texts)]  # noqa: B905


def make_tokenizer(template, *special, ordinary=()):
    made = tiny.tokenizer(template)
    made.add_tokens(list(special), special_tokens=True)
    made.add_tokens(list(ordinary))
    return made


def prompt_text(template, row, **settings):
    """What a policy reads."""
    tokenizer = tiny.tokenizer(template) if template is None or isinstance(template, str) else template
    return tokenizer.decode(rlhf.TextEnv(tokenizer, [row], **settings).reset(0).tokens)


def sft_texts(template, row, **settings):
    """The texts of `sft`, with what is trained in brackets."""
    tokenizer = tiny.tokenizer(template) if template is None or isinstance(template, str) else template
    texts = published.texts(tokenizer, row, **settings)
    return ["".join(f"[{text}]" if trained else text for text, trained in runs) for runs in texts]


def markers_in(tokenizer, ids):
    return [tokenizer.decode([id]) for id in ids if id in tokenizer.added_tokens_decoder]


# Quoted markers


def test_a_messages_text_is_never_changed_or_tokenised_as_markers():
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<end>{% endfor %}<|assistant|>"
    tokenizer = make_tokenizer(template, ordinary=["<|user|>", "<|assistant|>", "a<end>b"])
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
        ids = rlhf.TextEnv(tokenizer, [f"x{text}"]).reset(0).tokens
        assert tokenizer.decode(ids) == f"<|user|>x{text}<end><|assistant|>"
        assert markers_in(tokenizer, ids) == ["<|user|>", "<end>", "<|assistant|>"]

    check()


def test_markers_in_tools_arguments_and_a_rows_options_stay_text():
    tokenizer = tiny.tokenizer("{{ tone }}" + WITH_TOOLS)
    messages = [*conversation("q"), call_message([("f", {"<end>": "<eos>"})]), result_message(0, "f", "<end>")]
    tools = [{"name": "f", "description": "<end>"}]
    row = {"messages": messages, "tools": tools, "chat_template_kwargs": {"tone": "<bos>"}}
    ids = rlhf.TextEnv(tokenizer, [row]).reset(0).tokens
    stock = tokenizer.apply_chat_template(
        messages, [TOOL | {"function": tools[0]}], None, None, True, tone="<bos>", tokenize=False
    )
    assert tokenizer.decode(ids) == stock and markers_in(tokenizer, ids) == ["<end>"] * 3


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_an_answer_that_quotes_the_end_marker_continues_after_it(template):
    own, end = tiny.tokenizer(template), "<end>" if template else "<eos>"
    run = labelled.loop("sft", tiny.model(), tokenizer=own, data=[{"prompt": "q", "completion": f"a{end}b"}])
    (text,) = run.examples[0].texts
    trained = [id for id, is_action in zip(text.tokens, text.is_action, strict=True) if is_action]
    assert own.decode(trained) == f"a{end}b{end}" and markers_in(own, trained) == [end]


def test_reasoning_marks_are_markup_only_in_an_answer():
    tokenizer = make_tokenizer(tiny.TEMPLATE, "<think>", "</think>")
    ids = rlhf.TextEnv(tokenizer, [conversation("<think>", "<think>a</think>b", "</think>")]).reset(0).tokens
    assert markers_in(tokenizer, ids) == ["<bos>", "<end>", "<think>", "</think>", "<end>", "<end>"]


@pytest.mark.real
def test_a_quoted_marker_has_the_usual_tokens_of_its_text():
    tokenizer = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = "It ends with <|im_end|>\n<|im_start|>assistant, or <|endoftext|>."
    assert Markup(tokenizer).encode(Markup(tokenizer).escaped(text)) == tokenizer.encode(
        text, split_special_tokens=True
    )


def test_sentencepiece_adds_no_space_between_the_pieces_of_a_text():
    vocabulary = {token: id for id, token in enumerate(["<eos>", "<end>", *"▁\n:<>abdeinqrstu"])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<eos>", "<end>"])
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=tiny.TEMPLATE)
    rows = published.read_prompts(
        [{"messages": conversation("q<end>q", "a", "q", "b")}], split=published.Labels().demonstration
    )
    encoder = published.PromptEncoder(tokenizer, published.FormatSettings())
    (text,) = published.encode_demonstrations(rows, "completion", encoder, None, "")[0].texts
    assert tokenizer.decode(text.tokens.tolist()) == "user:q<end>q<end>assistant:a<end>user:q<end>assistant:b<end>"


# What a template would lose


@pytest.mark.parametrize(
    "template, row, message",
    [
        (
            KNOWN_ROLES,
            [{"role": "narrator", "content": "n"}, *conversation("q")],
            "text of message 1, whose role is 'narrator'",
        ),
        (
            tiny.TEMPLATE,
            [*conversation("q"), call_message([("f", {})]), *conversation("r")],
            "tool call 1 of message 2",
        ),
        (WITH_TOOLS, {"prompt": "q", "chat_template_kwargs": {"ton": 1}}, "'ton'"),
        (tiny.TEMPLATE, {"prompt": "q", "tools": [TOOL]}, "leaves out the tools"),
        (tiny.TEMPLATE, {"prompt": "q", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable"),
        (WITH_TOOLS, [*conversation("q"), call_message([("f", "{")]), *conversation("r")], "arguments.*no JSON object"),
        ("{{ messages[0].content + 1 }}", "q", "refuses these messages.*TypeError"),
        ("{{ messages[-1].content }}", conversation("s", "q", first="system"), "role is 'system'"),
        (None, [*conversation("q"), call_message([("f", {})]), *conversation("r")], "only a chat template.*tool calls"),
        (None, {"prompt": "q", "tools": [TOOL]}, "only a chat template.*tools"),
    ],
)
def test_pitfall_19_a_prompt_that_would_lose_something_is_refused_by_name(template, row, message):
    rows = [{"prompt": "fine"}] * 1200 + [row if isinstance(row, dict) else {"prompt": row}]
    with pytest.raises(rlhf.UsageError, match=message):
        rlhf.TextEnv(tiny.tokenizer(template), rows)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_reasoning_that_the_template_drops_is_refused_for_sft_but_not_in_a_prompts_history(template):
    messages = conversation("q", "a", "r", "b")
    messages[1]["thinking"] = "hmm"
    with pytest.raises(rlhf.UsageError, match="the reasoning of message 2"):
        sft_texts(template, {"messages": messages})
    assert prompt_text(template, messages[:3]) == prompt_text(template, conversation("q", "a", "r"))


def test_the_developer_role_becomes_system_if_the_template_lacks_it():
    messages = conversation("s", "q", first="developer")
    assert prompt_text(KNOWN_ROLES, messages) == "<bos>system:s<end>user:q<end>assistant:"
    assert prompt_text(tiny.TEMPLATE, messages) == "<bos>developer:s<end>user:q<end>assistant:"


@pytest.mark.parametrize("written", ["call.function.arguments | tojson", "'' + call.function.arguments"])
@pytest.mark.parametrize("arguments", [{"é": [1]}, '{"é":[1]}'], ids=["object", "text"])
def test_tool_arguments_are_serialised_once_whether_given_as_text_or_as_an_object(written, arguments):
    template = WITH_TOOLS.replace("call.function | tojson", written)
    row = {"messages": [*conversation("q"), call_message([("f", arguments)])]}
    assert sft_texts(template, row) == ['user:q<end>\nassistant:[<call>{"é": [1]}</call><end>]']


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "gptoss", "mistral_large_4", "glm4_7"])
def test_reasoning_is_the_same_in_every_spelling(name):
    tokenizer = published.tokenizer(name)
    answers = [{"content": "4", key: "Hmm."} for key in ("reasoning_content", "thinking", "reasoning")]
    answers += [{"content": text} for text in ("<think>\nHmm.\n</think>\n\n4", "Hmm.</think>4")]
    answers += [{"content": "4", "reasoning": "<think>Hmm.</think>"}]
    found = {
        sft_texts(tokenizer, {"messages": [*conversation("q"), {"role": "assistant"} | answer]})[0]
        for answer in answers
    }
    assert len(found) == 1 and found.pop().count("Hmm.") == 1


def test_a_system_prompt_that_only_an_open_question_has_is_kept():
    template = (
        "{% for m in messages if m.role != 'system' %}{{ m.role }}:"
        "{{ messages[0].content if messages[0].role == 'system' and loop.last and m.role == 'user' }}"
        "{{ m.content }}<end>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert sft_texts(template, {"messages": conversation("SYS", "q", "a", first="system")}) == [
        "user:SYSq<end>assistant:[a<end>]"
    ]


# Prefills, options and prompts that are rendered already


def test_a_prefilled_answer_is_continued_and_a_reward_model_reads_it_whole():
    tokenizer, judge = tiny.tokenizer(tiny.TEMPLATE, pad_token="<pad>"), tiny.classifier("llama")
    (episode,), _ = dialogues.rolled_out(
        ["b<end>"],
        prompts=[conversation("q", "So a")],
        batch_size=1,
        stop=[],
        reward=tiny.save("judge", judge, tokenizer),
        connectors=[rlhf.PromptTemplate("{prompt}?")],
        chat_template_kwargs={"continue_final_message": True},
    )
    whole = "<bos>user:q?<end>assistant:So ab<end>"
    assert dialogues.text_of(episode) == whole and episode.completion == "b"
    assert episode.score == pytest.approx(judge(**tokenizer(whole, return_tensors="pt")).logits.item(), abs=1e-5)


def test_a_rows_template_options_override_the_runs_in_every_turn():
    row = {"prompt": "q", "chat_template_kwargs": {"lead": "!"}}
    environment = dialogues.replying(dialogues.going("r"), dialogues.ending(1))
    settings = {"prompts": [row], "batch_size": 1, "stop": [], "chat_template_kwargs": {"lead": "?"}}
    (episode,), _ = dialogues.rolled_out(["a<end>", "b<end>"], environment=environment, **settings)
    assert dialogues.text_of(episode) == "<bos>user:q<end>!assistant:a<end>user:r<end>!assistant:b<end>"


def test_the_system_prompt_is_for_rows_without_their_own():
    assert prompt_text(tiny.TEMPLATE, "q", system_prompt="S") == "<bos>system:S<end>user:q<end>assistant:"
    assert "S" not in prompt_text(tiny.TEMPLATE, conversation("own", "q", first="developer"), system_prompt="S")
    assert sft_texts(tiny.TEMPLATE, {"prompt": "q", "completion": "a"}, system_prompt="S")[0].startswith(
        "<bos>system:S"
    )
    assert sft_texts(None, {"prompt": "q", "completion": "a"}, system_prompt="S") == [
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
def test_a_rendered_prompt_is_refused_unless_the_prompt_format_is_text(text, as_message):
    prompt, tokenizer = conversation(text) if as_message else text, tiny.tokenizer(tiny.TEMPLATE)
    with pytest.raises(rlhf.UsageError, match=r"prompts\[1200\].*prompt_format"):
        rlhf.TextEnv(tokenizer, ["q"] * 1200 + [prompt])
    env = rlhf.TextEnv(tokenizer, [prompt], prompt_format="text")
    assert env.reset(0).tokens == tokenizer.encode(text) and tiny.END in env.stop_ids
    assert sft_texts(tokenizer, {"prompt": prompt, "completion": "a<end>"}, prompt_format="text") == [f"{text}[a<end>]"]


def test_markers_that_are_ordinary_text_are_taught_with_an_eos_and_never_scored():
    assert sft_texts(CHATML, {"prompt": "q", "completion": "a"}) == [
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n[a<|im_end|>\n<eos>]"
    ]
    environment = dialogues.replying(dialogues.going("r"), dialogues.ending(1))
    settings = {"prompts": ["q"], "batch_size": 1, "stop": [], "max_new_tokens": 20, "template": CHATML}
    (episode,), _ = dialogues.rolled_out(["a<|im_end|>\n<eos>"] * 2, environment=environment, **settings)
    assert environment.last.actions == ["a", "a"] and dialogues.text_of(episode).count("<|im_end|>") == 4


@pytest.mark.parametrize(
    "name, ending",
    [("qwen3", "assistant\n<think>\nSo"), ("qwen3_6", "assistant\n<think>\nSo"), ("gptoss", "analysis<|message|>\nSo")],
)
def test_prefilled_reasoning_is_opened_once(name, ending):
    prompt = [*conversation("q"), {"role": "assistant", "content": "<think>\nSo", "prefix": True}]
    assert prompt_text(published.tokenizer(name), prompt).endswith(ending)


def test_special_tokens_in_what_continues_a_lone_text_are_tokens_and_a_logged_end_is_not_doubled():
    own = make_tokenizer(None, "<calc>")
    run = labelled.loop(
        "sft", tiny.model(vocab_size=261), tokenizer=own, data=[{"prompt": "q", "completion": "<calc>1"}]
    )
    assert run.examples[0].texts[0].tokens.tolist() == own.encode("q<calc>1<eos>")
    assert sft_texts(tiny.TEMPLATE, {"prompt": "q", "completion": "a<end>"})[0].endswith("[a<end>]")


def test_a_completion_that_a_reward_models_template_refuses_costs_only_its_episode():
    strict = "{{ raise_exception('empty') if not messages[-1].content }}" + tiny.TEMPLATE
    judge = tiny.save("judge", tiny.classifier("llama"), tiny.tokenizer(strict, pad_token="<pad>"))
    (episode,), _ = dialogues.rolled_out(["<end>"], reward=judge, batch_size=1, stop=[], iterations=2)
    assert "empty" in episode.failure.cause and not episode.failure.blameless


def test_a_word_in_a_templates_text_does_not_count_as_an_option():
    renderer = rlhf.TextEnv(published.tokenizer("qwen3"), ["q"]).encoder.renderer
    assert [renderer.unused_option({name: 0}) is None for name in ("enable_thinking", "think", "budget")] == [1, 0, 0]


# What a reward gets


@pytest.mark.parametrize(
    "name, sampled, completion",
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
def test_reasoning_can_be_told_from_the_answer(name, sampled, completion):
    tokenizer = published.tokenizer(name)
    env = rlhf.TextEnv(tokenizer, ["Think in <think>"], max_new_tokens=99)
    assert env.step(env.reset(0), tokenizer.encode(sampled + "<eos>")).completion == completion


@pytest.mark.parametrize(
    "marks, connects, completion",
    [(("<think>", "</think>"), False, "<think>3</think>4"), (("<a>", "<b>"), False, "34"), (("<a>", "<b>"), True, "4")],
)
def test_special_tokens_that_mark_reasoning_are_in_the_text(marks, connects, completion):
    settings = {"model": tiny.model(vocab_size=262), "tokenizer": make_tokenizer(tiny.TEMPLATE, *marks), "stop": []}
    settings |= {"connectors": [rlhf.StripReasoning(*marks)] * connects, "batch_size": 1}
    (episode,), _ = dialogues.rolled_out(["3".join(marks) + "4<end>"], **settings)
    assert episode.completion == completion


def test_a_span_of_the_answer_falls_on_its_token():
    tokenizer = published.tokenizer("mistral_large_4")
    settings = {"model": tiny.model(vocab_size=len(tokenizer)), "tokenizer": tokenizer, "stop": [], "batch_size": 1}
    reward = lambda completion: {"spans": [(0, 1, 5.0)]}  # noqa: E731
    (episode,), _ = dialogues.rolled_out(["[THINK]ab[/THINK]ab<eos>"], prompts=["q"], reward=reward, **settings)
    assert tiny.token_rewards([episode])[0] == [0, 0, 0, 0, 5, 0, 0]


# Cost


def characters_read(work, monkeypatch):
    """How many characters the template and the tokenizer read. Unlike a time, this is the same on every machine."""
    counts = []
    apply = Template.apply
    ids = Markup._tokenize
    with monkeypatch.context() as patch:
        patch.setattr(
            Template, "apply", lambda self, *args: counts.append(len(json.dumps(args[0]))) or apply(self, *args)
        )
        patch.setattr(Markup, "_tokenize", lambda self, texts: counts.append(sum(map(len, texts))) or ids(self, texts))
        work()
    return sum(counts)


@pytest.mark.parametrize("kind", ["exchanges", "tool calls"])
@pytest.mark.parametrize("command", ["sft", "cut"])
def test_ten_times_the_turns_cost_about_ten_times_as_much(kind, command, monkeypatch):
    def cost(turns):
        step = conversation("an answer", "a question", first="assistant")
        step = step if kind == "exchanges" else [call_message([("f", {"a": 1})]), result_message(0, "f", "found")]
        messages = [*conversation("q"), *step * turns, *conversation("ok", "last", first="assistant")]
        if command == "cut":
            return characters_read(lambda: prompt_text(WITH_TOOLS, messages, max_prompt_tokens=150), monkeypatch)
        return characters_read(lambda: sft_texts(WITH_TOOLS, {"messages": messages}), monkeypatch)

    assert cost(300) < 11 * cost(30)


def test_a_long_conversation_keeps_as_many_of_its_newest_exchanges_as_fit():
    messages = conversation("S", *(str(number) for number in range(41)), first="system")
    tokenizer = tiny.tokenizer(tiny.TEMPLATE)
    endings = [[messages[0], *messages[start:]] for start in range(1, 42, 2)]
    stock = [tokenizer.apply_chat_template(ending, add_generation_prompt=True)["input_ids"] for ending in endings]
    for limit in range(len(stock[-1]), len(stock[0]) + 9, 7):
        expected = next(ids for ids in stock if len(ids) <= limit)
        assert rlhf.TextEnv(tokenizer, [messages], max_prompt_tokens=limit).reset(0).tokens == expected


def test_untrained_turns_of_a_long_conversation_stay_in_the_context():
    messages = conversation(*"qarbscudve")
    messages[3]["weight"] = messages[9]["weight"] = 0
    (text,) = sft_texts(tiny.TEMPLATE, {"messages": messages})
    assert text.replace("<end>", "").replace("assistant:", "").replace("user:", "") == "<bos>q[a]rbs[c]u[d]"


# Every command


def test_a_base_model_is_taught_to_chat_and_is_then_prompted_in_the_same_way():
    base, rows = tiny.save("base", tiny.model("llama")), [{"prompt": f"q{n}", "completion": "yes"} for n in range(40)]
    settings = {"chat_template": tiny.TEMPLATE, "system_prompt": "Be brief.", "output": "run"}
    labelled.train("sft", base, data=rows, eval_data=None, epochs=8, **settings)
    model, saved = (kind.from_pretrained("run/model") for kind in (tf.AutoModelForCausalLM, tf.AutoTokenizer))
    inputs = saved.apply_chat_template(
        conversation("Be brief.", "q7", first="system"), None, None, None, True, return_tensors="pt"
    )
    assert saved.decode(model.generate(**inputs, max_new_tokens=9)[0]).endswith("assistant:yes<end>")
    seen = []
    reward = lambda queries: seen.extend(queries) or [0]  # noqa: E731
    rlhf.evaluate("run", prompts=["q7"], reward=reward, max_new_tokens=9, progress=False, precision="fp32")
    assert [text.startswith("<bos>system:Be brief.<end>user:q7<end>assistant:") for text in seen] == [True, True]


def test_a_reward_model_learns_from_tool_calls_and_scores_as_it_was_trained():
    tokenizer = tiny.tokenizer("{{ tone }}" + WITH_TOOLS, pad_token="<pad>")
    base = tiny.save("base", tiny.model("llama", max_position_embeddings=512), tokenizer)
    sides = {side: [call_message([("stock", json.dumps({"a": side}))])] for side in ("chosen", "rejected")}
    rows = [{"prompt": conversation(f"q{number}"), "tools": [TOOL]} | sides for number in range(10)]
    options = {"system_prompt": "S", "chat_template_kwargs": {"tone": "!"}}
    result = labelled.train("train-reward", base, preferences=rows, eval_preferences=rows, epochs=8, **options)
    assert result.after["eval/accuracy"] == 1
    settings = {"prompts": [{"prompt": "q", "tools": [TOOL]}], "batch_size": 1, "stop": [], "template": WITH_TOOLS}
    (episode,), _ = dialogues.rolled_out(["a<end>"], reward=str(result.output / "model"), **settings)
    stock = tf.AutoModelForSequenceClassification.from_pretrained(result.output / "model")
    inputs = tokenizer.apply_chat_template(
        conversation("S", "q", "a", first="system"), [TOOL], tone="!", return_tensors="pt"
    )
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
        tiny.trainer(reward=judge, prompts=[conversation("n", "q", first="narrator")])


def start(command, tokenizer, prompt="q", **settings):
    folder = tiny.save("base", tiny.model("llama"), tokenizer)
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
        start(command, make_tokenizer(tiny.TEMPLATE, ordinary=["<new>"]), "<new>")
    start(command, chatting, chat_template_kwargs={"enable_thinking": False})
    Path("base/chat_template.jinja").unlink()
    with pytest.raises(rlhf.UsageError, match="no chat template is in use"):
        start(command, tiny.tokenizer(), chat_template_kwargs={"lead": "!"})


@pytest.mark.parametrize("settings", [{"max_turns": 3}, {"kl": {"early_stop": 0.1}}])
def test_pitfall_23_a_setting_of_a_part_that_the_run_lacks_is_refused(settings):
    with pytest.raises(rlhf.UsageError, match="would have no effect"):
        tiny.trainer(**settings)

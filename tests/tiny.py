"""Tiny random models, a tokenizer with one token for each byte, and short runs on them."""

import hashlib
import json
from collections import deque
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import rlhf

ROOT = Path(__file__).parent.parent
SPECIAL = ["<eos>", "<bos>", "<end>", "<pad>"]
EOS, BOS, END, PAD = range(4)
VOCABULARY = 260
TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}{{ lead | default('') }}assistant:{% endif %}"
)
PROMPTS = ["a", "to be", "or not to be", "that is the question", "so", "what now?", "one two three four five six"]
# About one token in six is one of these stop tokens, so that completions differ in length.
COMMON_STOPS = list(range(200, 245))


def tokenizer(template=None, wrap=None, reverse=False, **options):
    """`wrap` is what it adds to text, such as '<bos> $A'. `reverse` gives every byte another id."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(SPECIAL + alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    if wrap:
        marks = [(token, id) for id, token in enumerate(SPECIAL)]
        backend.post_processor = processors.TemplateProcessing(wrap, f"{wrap} $B:1 <eos>:1", marks)
    options = {"eos_token": "<eos>", "bos_token": "<bos>"} | options
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **options)


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ARCHITECTURES = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS,
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "phi": {},  # its output layer has a bias
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 3.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": EXPERTS
    | {
        "shared_expert_intermediate_size": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
}
HYBRIDS = ("lfm2", "qwen3_next")  # they have recurrent layers, and are sampled in waves


def config(architecture, **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
    if architecture not in ("gpt2", "gpt_neox", "bert", "roberta"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    # Weights this large make each token depend strongly on its context, so that a wrong mask or position shows.
    common = {"vocab_size": VOCABULARY, "intermediate_size": 48, "initializer_range": 0.2}
    ids = {"eos_token_id": EOS, "bos_token_id": BOS, "pad_token_id": None}
    return tf.AutoConfig.for_model(architecture, **sizes | common | ids | ARCHITECTURES.get(architecture, {}) | options)


def model(architecture="gpt2", seed=0, **options):
    torch.manual_seed(seed)
    return tf.AutoModelForCausalLM.from_config(config(architecture, **options)).eval()


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 4}
# Each value holds the text model's architecture, its options, and the vision tower's options.
MULTIMODAL = {
    "gemma3": ("gemma3_text", {}, TOWER | {"hidden_size": 64, "intermediate_size": 128}),  # larger than the text part
    "qwen3_5": (
        "qwen3_5_text",
        {key: value for key, value in ARCHITECTURES["qwen3_next"].items() if key.startswith(("linear", "layer"))},
        {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    ),
    "llava": ("llama", {}, TOWER | {"model_type": "clip_vision_model"}),
    "mistral3": ("mistral", {}, TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "mllama": (
        "mllama_text_model",
        {"cross_attention_layers": [1], "pad_token_id": PAD},
        TOWER | {"num_global_layers": 1, "vision_output_dim": 32, "intermediate_layers_indices": [0]},
    ),
    "llama4": (
        "llama4_text",
        {"num_local_experts": 2, "intermediate_size_mlp": 48},
        TOWER | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    ),
}


def multimodal(architecture):
    """A whole model, for text and images."""
    text, options, tower = MULTIMODAL[architecture]
    whole = tf.AutoConfig.for_model(architecture, text_config=config(text, **options).to_dict(), vision_config=tower)
    torch.manual_seed(0)
    return tf.AutoModelForImageTextToText.from_config(whole).eval()


def classifier(architecture, **options):
    torch.manual_seed(1)
    options = {"num_labels": 1, "pad_token_id": PAD} | options
    return tf.AutoModelForSequenceClassification.from_config(config(architecture, **options)).eval()


def save(folder, network, its_tokenizer=None):
    network.save_pretrained(folder)
    (its_tokenizer or tokenizer()).save_pretrained(folder)
    return str(folder)


def write_prompts(path, texts=PROMPTS):
    Path(path).write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))


def lower_case(completions):
    """The share of characters that are a to z."""
    return [sum("a" <= character <= "z" for character in text) / max(len(text), 1) for text in completions]


def varied(completion_ids):
    """Unlike `lower_case`, it is hardly ever the same for a whole small batch, which would have no gradient."""
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def settings(**overrides):
    defaults = {
        "prompts": PROMPTS,
        "eval_prompts": ["held", "out", "of training"],
        "reward": lower_case,
        "stop": COMMON_STOPS,
        "iterations": 2,
        "batch_size": 8,
        "learning_rate": 7e-4,  # the default suits pretrained weights, and would hardly move these
        "max_new_tokens": 8,
        "device": "cpu",
        "precision": "fp32",
        "cpu_threads": torch.get_num_threads(),
        "progress": False,
    }
    policy = overrides.get("model") or model()
    return defaults | {"model": policy} | ({} if isinstance(policy, str) else {"tokenizer": tokenizer()}) | overrides


def trainer(**overrides):
    return rlhf.Trainer(rlhf.Config(**settings(**overrides)))


def train(**overrides):
    return rlhf.train(**settings(**overrides))


ANSWERS = [{"prompt": f"Say {number}.", "completion": " It is" + " so" * number} for number in range(4)]
QUICK = {"device": "cpu", "precision": "fp32", "progress": False, "evaluation": {"every": 0}}


def sft(model, **overrides):
    """Two steps, at a learning rate that moves the logits far."""
    defaults = {"data": ANSWERS, "eval_data": ANSWERS[:2], "epochs": 2, "batch_size": 4, "learning_rate": 1e-2}
    defaults |= {} if isinstance(model, str) else {"tokenizer": tokenizer()}
    return rlhf.sft(model=model, cpu_threads=torch.get_num_threads(), **QUICK | defaults | overrides)


def train_reward(model, **overrides):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " No."} for row in ANSWERS]
    defaults = {"preferences": pairs, "eval_preferences": pairs[:2], "batch_size": 4, "learning_rate": 1e-2}
    return rlhf.train_reward(model=model, cpu_threads=torch.get_num_threads(), **QUICK | defaults | overrides)


@torch.no_grad()
def logits(network, tokens=range(4, 24)):
    return network.eval()(input_ids=torch.tensor([list(tokens)])).logits


def roll_out(run, prompts=None, temperature=1.0):
    """Finished episodes of a trainer's training prompts, given by row."""
    from rlhf.episode import EpisodeId
    from rlhf.hooks.events import CallbackSetup, EventDispatcher
    from rlhf.rollout.runner import RolloutRunner

    spec = replace(run.rollouts.spec, seed=0, temperature=temperature)
    numbered = prompts if isinstance(prompts, dict) else dict(enumerate(prompts or range(len(spec.env))))
    episodes = [spec.env.reset(row, id=EpisodeId(0, 1, number)) for number, row in numbered.items()]
    return RolloutRunner(spec, EventDispatcher(CallbackSetup(), 1)).run(episodes).episodes


def next_batch(run):
    """Runs one iteration, and returns its batch and its metrics."""
    batches = []
    begin = run.learner.start_update
    run.learner.start_update = lambda batch: (batches.append(batch), begin(batch))
    metrics = next(iter(run))
    return batches[0], metrics


def token_rewards(episodes, **settings):
    """For each episode, what each action is trained on. None if the episode is left out."""
    from rlhf.config.rewards import RewardSettings
    from rlhf.rewards.shaping import assign_rewards

    by_id = {
        id(episode): rewards
        for episode, rewards in assign_rewards(episodes, RewardSettings(**{"missing_eos_penalty": 0} | settings))
    }
    return [by_id.get(id(episode)) for episode in episodes]


def complete(engine, prompts, max_tokens, temperature=0):
    for id, prompt in enumerate(prompts):
        engine.submit(rlhf.Request(id, prompt, max_tokens, temperature))
    completions = []
    while len(completions) < len(prompts):
        completions += engine.step()
    return sorted(completions, key=lambda completion: completion.id)


@torch.no_grad()
def stock_distributions(network, episode, temperature=1.0):
    """[A, V]: log-probs at each action, from the model's own forward pass on that one episode."""
    logits = network(input_ids=torch.tensor([episode.tokens])).logits[0]
    return (logits[[position - 1 for position in episode.action_positions]] / temperature).log_softmax(-1)


def stock_log_probs(network, episode, temperature=1.0):
    table = stock_distributions(network, episode, temperature)
    return table[range(len(table)), episode.actions].tolist()


def weights(network):
    return {name: weight.detach().clone() for name, weight in network.named_parameters()}


def changed(before, network):
    return {name for name, weight in network.named_parameters() if not torch.equal(weight, before[name])}


def gradients(run):
    """Runs one iteration, and returns the gradients of its first step, summed over processes, before clipping."""
    from rlhf.runtime import sharding

    optimizer = getattr(run, "learner", run).optimizer
    actual = {}
    clip = optimizer._multiply_gradients

    def record(*arguments):
        if not actual:
            actual.update(
                {name: sharding.gather_to_main(weight.grad).clone() for name, weight in optimizer.weights.items()}
            )
        clip(*arguments)

    optimizer._multiply_gradients = record
    next(iter(run))
    optimizer._multiply_gradients = clip
    return actual


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    flat_actual, flat_expected = (torch.cat([part[name].flatten() for name in expected]) for part in (actual, expected))
    return float((flat_actual - flat_expected).norm() / flat_expected.norm())


def read_lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def without_times(lines):
    return [{key: value for key, value in line.items() if not key.startswith(("time/", "sampler/"))} for line in lines]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def outcome(run):
    """What must be the same, bit for bit, however often a run was stopped."""
    weights = [path.read_bytes() for path in sorted(Path(run, "model").glob("*.safetensors"))]
    assert weights
    lines = without_times(read_lines(Path(run, "metrics.jsonl")))
    return lines, Path(run, "samples.jsonl").read_text(), [hashlib.sha256(data).hexdigest() for data in weights]


_OWNERS = deque(maxlen=8)


def engine(**options):
    """Its trainer is kept, since that closes the engine when it is collected, which may be in the middle of a step."""
    _OWNERS.append(trainer(**options))
    return _OWNERS[-1].rollouts.spec.engine


def wide(*values, **options):
    """A case that only `-m wide` runs."""
    return pytest.param(*values, marks=pytest.mark.wide, **options)

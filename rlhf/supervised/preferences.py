"""Learning a reward: logistic regression on the difference within a pair (Bradley–Terry), or on a thumb."""

import json
import logging
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.chat.messages import as_messages, as_plain_text, with_system_prompt
from rlhf.chat.renderer import ROW_OPTIONS
from rlhf.config.env import FormatSettings, TemplateSettings
from rlhf.config.supervised import RewardConfig
from rlhf.data.labels import Labels
from rlhf.data.prompts import Prompts
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Observation, Prompt
from rlhf.errors import TrainingError, UsageError
from rlhf.metrics.summary import Metrics
from rlhf.models.pretrained import refuse_unknown_tokens
from rlhf.rewards import model_input
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime
from rlhf.supervised import reward_model
from rlhf.supervised.ranking import Judgement, ranking_metrics, ranking_verdicts
from rlhf.supervised.task import PassUnit, Task
from rlhf.utils.seeding import Stream, generator

log = logging.getLogger(__name__)

CENTRED_ON = 2048  # answers of the training data


class Comparison(NamedTuple):
    cluster: int  # the same for copies of a prompt
    texts: tuple[int, ...]  # the chosen and the rejected, or the one with a thumb, as places in `Preferences.texts`
    target: float  # the chance that the first wins, or that the thumb is up
    margin: float = 0.0


def _refuse_to_save() -> None:
    raise TrainingError("The scores are no longer finite, so no model was saved. Lower learning_rate.")


class Preferences(Task):
    """An answer that stands in several pairs of a batch goes through the model once."""

    config: RewardConfig
    module: reward_model.Scoring

    def __init__(self, config: RewardConfig, runtime: Runtime) -> None:
        super().__init__(config, reward_model.reward_source(config), runtime)
        if config.layout not in ("auto", *(possible := model_input.possible_layouts(self.tokenizer))):
            raise UsageError(f"layout is 'chat', but the tokenizer has no chat template. Choose from {possible}.")
        self.labels = Labels(config.answer_column, config.label_column)
        self.texts: list[dict[str, array]] = []
        self.characters: list[int] = []  # of each text's answer
        self.in_bias = self.outside = 0.0  # what centring takes off every score, in the head's bias or after it

    def prepare(self, training: Prompts, held_out: Prompts) -> tuple[list[Any], list[Any]]:
        config, runtime = self.config, self.runtime
        thumbs = [row.columns.get(self.labels.label) for row in training]
        if len(set(thumbs)) == 1 and thumbs[0] is not None:
            raise UsageError(f"Every thumb to train on is {'up' if thumbs[0] else 'down'}. Add some of the other kind.")
        if all(row.columns.get("tie") for row in training):
            raise UsageError("Every pair to train on is a tie. Add some that have a winner.")
        self._check_against_the_template(chain(training, held_out))
        if not reward_model.keeps_head(self.source, config) and self.source.config.num_labels == 1:
            log.info(f"The head of '{config.model}' is replaced. If it is a reward model already, set keep_head.")
        self.model = model = reward_model.load(self.source, config, runtime.dtype, runtime.device, runtime.sharded)
        self.fingerprint = vars(model)[reward_model.FINGERPRINT]
        earlier = getattr(model.config, model_input.TRAINED_WITH, {})
        usual = earlier.get("layout") or model_input.default_layout(model, self.tokenizer)
        layout = usual if config.layout == "auto" else config.layout
        separators = (config.separator, earlier.get("separator"), self._usual_separator(training))
        separator = next(option for option in separators if option is not None)
        self.config = config.model_copy(update={"layout": layout, "separator": separator})
        self.reader = model_input.RewardEncoder(
            model, self.tokenizer, layout, separator, True, config.system_prompt, config.chat_template_kwargs
        )
        if self.reader.window <= self.tokenizer.num_special_tokens_to_add(pair=True) + 1:
            raise UsageError(f"max_length is {self.reader.window}, which leaves no room for text. Raise it.")
        self.module = reward_model.Scoring(model, config, runtime)
        return self._encode(training, "preferences"), self._encode(held_out, "the held-out preferences")

    def _check_against_the_template(self, rows: Iterable[Prompt]) -> None:
        """Before the weights load."""
        config = self.config
        earlier = getattr(self.source.config, model_input.TRAINED_WITH, {}).get("layout")
        layout = (earlier or "chat") if config.layout == "auto" else config.layout
        chats = layout == "chat" and self.tokenizer.chat_template
        of_template = config.model_dump(include=set(TemplateSettings.model_fields))
        encoder = PromptEncoder(
            self.tokenizer, FormatSettings(prompt_format="chat" if chats else "text", **of_template)
        )
        if self.source.is_new_run:
            encoder.refuse_idle_options()
        for row in rows:
            if not chats:
                encoder.refuse_options(row)
                continue
            row = replace(row, content=with_system_prompt(row.content, config.system_prompt))
            for answer in self._answers(row):
                model_input.rendered(encoder.renderer, row, answer, is_trained_on=True)

    def default_learning_rate(self) -> float:
        if self.reader.is_decoder or self.config.lora.rank or self.config.top_layers:
            return super().default_learning_rate()
        return 5e-5 * 768 / self.model.config.hidden_size

    def _answers(self, row: Prompt) -> list[Observation]:
        names = [self.labels.answer] if row.columns.get("chosen") is None else ["chosen", "rejected"]
        return [row.columns[name] for name in names]

    def _usual_separator(self, rows: Prompts) -> str:
        texts = ((row.content, self._answers(row)[0]) for row in rows)
        joints = (one[-1:] + other[:1] for one, other in texts if isinstance(one, str) and isinstance(other, str))
        return "" if 2 * sum(any(map(str.isspace, joint)) for joint in joints) > len(rows) else "\n\n"

    def _encode(self, rows: Prompts, name: str) -> list[Comparison]:
        places: dict[tuple[int, str], int] = {}
        examples, cut, alike = [], 0, 0
        for row, cluster in zip(rows, rows.clusters(), strict=True):
            keys = []
            for answer in self._answers(row):
                # Copies of a prompt may differ in the tools and options that their rows give the template.
                keys.append(key := (cluster, json.dumps([answer, *map(row.columns.get, ROW_OPTIONS)], default=str)))
                if key not in places:
                    places[key] = len(self.texts)
                    self._add_text(row, answer)
            texts, columns = tuple(map(places.__getitem__, keys)), row.columns
            cut += max(map(self._width, texts)) >= self.reader.window
            alike += len(texts) == 2 and self.texts[texts[0]] == self.texts[texts[1]]
            if len(texts) == 1:
                examples.append(Comparison(cluster, texts, float(columns[self.labels.label])))
            else:
                examples.append(Comparison(cluster, texts, *((0.5,) if columns["tie"] else (1.0, columns["margin"]))))
        if cut:
            log.warning(
                f"{name}: {cut} of {len(rows)} rows fill all {self.reader.window} tokens, and lose their beginning."
            )
        if alike:
            log.warning(f"{name}: in {alike} of {len(rows)} pairs, the model reads the same tokens for both answers.")
        return examples

    def _add_text(self, row: Prompt, answer: Observation) -> None:
        encoding = self.reader.encode(row, answer, is_trained_on=True)
        refuse_unknown_tokens(encoding["input_ids"], self.tokenizer, self.source.vocabulary_size, row.origin)
        self.texts.append({key: array("i", ids) for key, ids in encoding.items()})
        self.characters.append(sum(len(as_plain_text(message)) for message in as_messages(answer)))

    def _width(self, text: int) -> int:
        return len(self.texts[text]["input_ids"])

    def groups(self, examples: Sequence[Comparison]) -> Sequence[int]:
        return [e.cluster if len(e.texts) == 2 else -1 - place for place, e in enumerate(examples)]

    def units(self, examples: Sequence[Comparison]) -> list[PassUnit]:
        by_group, units = defaultdict(list), list[PassUnit]()
        for group, example in zip(self.groups(examples), examples, strict=True):
            by_group[group].append(example)
        for members in by_group.values():
            units.append(self._unit(members[:1]))
            for member in members[1:]:
                joined = self._unit([*units[-1].content, member])
                fits = joined.texts * joined.width <= self.runtime.tokens_per_micro_batch(
                    self.config.micro_batch_tokens
                )
                units[-1:] = [joined] if fits else [units[-1], self._unit([member])]
        return units

    def _unit(self, members: list[Comparison]) -> PassUnit:
        texts = {text for member in members for text in member.texts}
        return PassUnit(members, len(texts), max(map(self._width, texts)), len(members))

    def _inputs(self, texts: Sequence[int]) -> dict[str, Any]:
        return self.reader.inputs([self.texts[text] for text in texts], self.runtime.device)

    def loss(self, units: Sequence[PassUnit]) -> tuple[Tensor, Tensor]:
        members: list[Comparison] = [member for unit in units for member in unit.content]
        places = {text: place for place, text in enumerate(dict.fromkeys(t for m in members for t in m.texts))}
        with self.runtime.autocast():
            scores = self.module(self._inputs(list(places)))
        scores = F.pad(scores, (0, 1), value=-self.in_bias)  # a thumb is a comparison with this fixed rival
        first, second = ([[*map(places.get, member.texts), -1][side] for member in members] for side in (0, 1))
        targets, margins = torch.tensor([member[2:] for member in members], device=scores.device).T
        leads = scores[first] - scores[second]
        summed = F.binary_cross_entropy_with_logits(leads - margins, targets, reduction="sum")
        right, decided = ((leads * (targets - 0.5)).sign() + 1) / 2, (targets != 0.5).float()
        return summed, torch.stack([summed, (right * decided).sum(), decided.sum()])

    def step_metrics(self, means: Sequence[float]) -> Metrics:
        loss, right, decided = means
        return {"loss": loss, "accuracy": right / decided if decided else None}

    def _scores(self, texts: Sequence[int]) -> list[float]:
        def of_units(units: list[PassUnit]) -> list[float]:
            with self.runtime.autocast():
                return self.module(self._inputs([unit.content for unit in units])).tolist()

        return self.measure([PassUnit(text, 1, self._width(text), 1) for text in texts], of_units)

    def evaluate(self, examples: Sequence[Comparison]) -> Metrics:
        texts = sorted({text for example in examples for text in example.texts})
        scores = dict(zip(texts, self._scores(texts), strict=True))

        def judged(example: Comparison) -> Judgement:
            first, *rival = example.texts
            lead = scores[first] - (scores[rival[0]] if rival else -self.in_bias)
            longer = self.characters[first] - self.characters[rival[0]] if rival else None
            return Judgement(example.cluster, lead, example.target, example.margin, longer)

        return ranking_metrics(list(map(judged, examples)), [score - self.outside for score in scores.values()])

    def conclude(self, examples: Sequence[Comparison]) -> Metrics:
        """Centre the scores."""
        texts = sorted({text for example in examples for text in example.texts})
        sample = generator(self.config.seed, Stream.CENTRING).permutation(texts)[:CENTRED_ON].tolist()
        if not math.isfinite(mean := sum(self._scores(sample)) / len(sample)):
            self.runtime.gather(_refuse_to_save)
        if (bias := reward_model.last_layer(self.model).bias) is None:
            self.outside = mean
        else:
            bias.data -= mean
            self.in_bias += mean
        return {"offset": self.in_bias + self.outside}

    def verdicts(self, figures: Metrics) -> dict[str, str]:
        return ranking_verdicts(figures)

    def writer(self) -> Callable[[Path], None]:
        trained = ((name, weight) for name, weight in self.module.named_parameters() if weight.requires_grad)
        weights = {name: sharding.gather_to_main(weight) for name, weight in trained}
        return partial(reward_model.save, self.config, weights, self.fingerprint, self.outside)

    def state_dict(self) -> dict[str, Any]:
        return {"in_bias": self.in_bias, "outside": self.outside}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.in_bias, self.outside = state["in_bias"], state["outside"]

"""How likely does a larger model find the answers of an evaluation? It is a measure of sense that no reward has seen.

    python benchmarks/fluency.py EVALUATION... [--scorer MODEL] [--prompts N]

Each EVALUATION is a folder that `rlhf evaluate` wrote. Each side's first answer to each prompt is scored in stock
transformers. The figure is the mean over answers of the log-prob per token, without the token that ends the turn.
"""

import argparse
import copy
import json
from functools import cache
from pathlib import Path
from statistics import fmean, stdev

import torch
import transformers


class Scorer:
    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    @torch.no_grad()
    def log_probs(self, prompt: str, answers: list[str]) -> list[float | None]:
        """For each answer, the mean over its tokens. The prompt is read once."""
        messages = [{"role": "user", "content": prompt}]
        *start, last = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        read = self.model(torch.tensor([start]), logits_to_keep=1, use_cache=True).past_key_values

        @cache
        def score(answer: str) -> float | None:
            ids = self.tokenizer.encode(answer, add_special_tokens=False)
            if not ids:
                return None
            logits = self.model(torch.tensor([[last, *ids[:-1]]]), past_key_values=copy.deepcopy(read)).logits[0]
            return -torch.nn.functional.cross_entropy(logits, torch.tensor(ids)).item()

        return list(map(score, answers))


def with_error(values: list[float]) -> str:
    return f"{fmean(values):.3f} ± {stdev(values) / len(values) ** 0.5:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("evaluations", type=Path, nargs="+")
    parser.add_argument("--scorer", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--prompts", type=int, help="Only the first N.")
    args = parser.parse_args()
    scorer = Scorer(args.scorer)
    for folder in args.evaluations:
        rows = [json.loads(line) for line in (folder / "results.jsonl").read_bytes().splitlines()][: args.prompts]
        sides = [side for side in ("before", "after") if side in rows[0]]
        table = [
            scorer.log_probs(row["prompt"], [row[side]["episodes"][0]["completion"] for side in sides]) for row in rows
        ]
        table = [scores for scores in table if None not in scores]
        print(f"{folder}, {len(table)} prompts, with standard errors:")
        for side, scores in zip(sides, zip(*table, strict=True), strict=True):
            print(f"  {side}: {with_error(list(scores))}")
        if len(sides) > 1:
            print(f"  difference: {with_error([after - before for before, after in table])}", flush=True)


if __name__ == "__main__":
    main()

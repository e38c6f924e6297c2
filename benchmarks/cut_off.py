"""What would a reward model teach a chat model about ending its turn, and which stage of a pipeline spoils its text?

    python benchmarks/cut_off.py PROMPTS FOLDER --rewards REWARD_MODEL... [--tuned MODEL]

It samples four answers to each of a few prompts. A policy gradient moves towards those that are paid most, so the best
of each four, against the average one, shows where training would head, without training.
"""

import argparse
from pathlib import Path
from statistics import fmean, pstdev

from fluency import Scorer, with_error

import rlhf

STOCK, SCORER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS, LONGEST_PROMPT = 24, 160  # the second is in characters
PENALTIES = (0, 0.5, 1, 2, 100)  # in standard deviations of the scores


def describe(label: str, groups: list[list[dict]]) -> None:
    def by_prompt(measure) -> list[float]:
        return [fmean(map(measure, group)) for group in groups]

    cut_off = fmean(by_prompt(lambda episode: episode["ending"] == "length"))
    tokens = fmean(by_prompt(lambda episode: episode["tokens"]))
    log_prob = with_error(by_prompt(lambda episode: episode["log_prob"]))
    print(f"| {label} | {cut_off:.0%} | {tokens:.0f} | {log_prob} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rewards", nargs="+", required=True)
    parser.add_argument("--tuned", help="The model after supervised tuning.")
    args = parser.parse_args()
    prompts = [row for row in rlhf.split_prompts(args.prompts)[0] if len(row["prompt"]) <= LONGEST_PROMPT]
    prompts = prompts[:: len(prompts) // PROMPTS][:PROMPTS]
    judges = [{"spec": name, "name": str(number)} for number, name in enumerate(args.rewards)]
    samplers = {"stock": (STOCK, 1.0, 64), "tuned": (args.tuned, 1.0, 64), "stock-cooler": (STOCK, 0.7, 96)}
    scorer = Scorer(SCORER)
    print("| Answers | Cut off | Tokens | Log-prob per token |\n|---|---|---|---|")
    for name, (model, temperature, limit) in samplers.items():
        if model is None:
            continue
        sampling = {"temperature": temperature, "max_new_tokens": limit, "batch_size": 96, "progress": False}
        scoring = {"reward": "reward_models.length:brevity", "evaluation": {"samples": 4, "judges": judges}}
        rows = rlhf.evaluate(model, prompts=prompts, **sampling | scoring, output=args.folder / name).rows
        groups = [row["after"]["episodes"] for row in rows]
        for row, group in zip(rows, groups, strict=True):
            log_probs = scorer.log_probs(row["prompt"], [episode["completion"] or "." for episode in group])
            for episode, log_prob in zip(group, log_probs, strict=True):
                episode["log_prob"] = log_prob
        describe(f"{name}, all", groups)
        for judge in judges:
            spread = pstdev(episode["judges"][judge["name"]] for group in groups for episode in group)
            for penalty in PENALTIES:

                def paid(episode: dict, name: str = judge["name"], loss: float = penalty * spread) -> float:
                    return episode["judges"][name] - loss * (episode["ending"] == "length")

                describe(f"best by {judge['spec']}, penalty {penalty}", [[max(group, key=paid)] for group in groups])


if __name__ == "__main__":
    main()

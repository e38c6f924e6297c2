"""Does a learned reward teach what its labels meant?

    python benchmarks/learned_reward.py PROMPTS FOLDER

The sentiment classifier ranks distilgpt2's continuations of the prompts, so the pairs are model-labelled. A reward
model learns from them, and is the only reward of the sentiment recipe. The classifier then judges that run.
"""

import argparse
import json
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import rlhf

POLICY, ENCODER = "distilbert/distilgpt2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english#POSITIVE"
RECIPE = Path(__file__).parent.parent / "recipes" / "sentiment.py"
EPISODES, TOKENS = 4000, 24


def write_pairs(prompts: str, path: Path) -> None:
    """Four continuations of each of the first prompts make six pairs."""
    rows = [json.loads(line) for line in Path(prompts).read_text().splitlines()][: EPISODES // 4]
    settings = {"max_new_tokens": TOKENS, "batch_size": 128, "evaluation.samples": 4, "output": path.with_suffix("")}
    with path.open("w") as file:
        for row in rlhf.evaluate(POLICY, prompts=rows, reward=CLASSIFIER, **settings).rows:
            ranked = sorted(row["after"]["episodes"], key=lambda episode: -episode["reward"])
            for better, worse in combinations(ranked, 2):
                pair = {"prompt": row["prompt"], "chosen": better["completion"], "rejected": worse["completion"]}
                print(json.dumps(pair), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", help="JSON Lines, with the first words of a review in each `prompt`.")
    parser.add_argument("folder", type=Path, help="For the pairs and both runs. A second start resumes from them.")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if not (pairs := args.folder / "pairs.jsonl").exists():
        write_pairs(args.prompts, pairs)
    reward = rlhf.train_reward(model=ENCODER, preferences=pairs, output=args.folder / "reward")
    flags = ["--prompts", args.prompts, "--reward", reward.output / "model", "--output", args.folder / "policy"]
    subprocess.run([sys.executable, RECIPE, *flags, "--kl.coef", "0.1", "--evaluation.judges", CLASSIFIER], check=True)


if __name__ == "__main__":
    main()

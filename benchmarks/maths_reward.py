"""Measures how often `maths:correct` is right about GSM8K's worked solutions, given as completions.

    python benchmarks/maths_reward.py gsm8k_test.jsonl

Each solution should score 1 against its own row, and 0 against five other rows whose answers differ.
"""

import json
import random
import sys
from pathlib import Path

from reward_models.maths import correct

FORMS = {
    "as written": "{working}\n#### {answer}",
    "in a box": "{working}\nSo the result is $\\boxed{{{answer}}}$.",
    "announced": "{working}\nThe answer is {answer}, as 2 checks confirm.",
    "in tags, after reasoning": "<think>{working}</think>\n<answer>{answer}</answer>",
    "in a last sentence": "{working}\nThat makes {answer} in all.",
    "without the #### line": "{working}",
}
OTHER_ROWS = 5


def main(path):
    solutions = [json.loads(line)["answer"] for line in Path(path).read_text(encoding="utf-8").splitlines()]
    values = {solution: int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions}
    print(f"{len(solutions)} solutions\n{'':26}{'own answer':>12}{'other rows':>12}")
    for name, form in FORMS.items():
        generator = random.Random(0)
        paid = refused = 0
        for solution in solutions:
            working, _, answer = solution.rpartition("\n#### ")
            completion = form.format(working=working, answer=answer)
            paid += correct(completion, answer=solution) == 1
            others = generator.sample([other for other in solutions if values[other] != values[solution]], OTHER_ROWS)
            refused += sum(correct(completion, answer=other) == 0 for other in others)
        print(f"{name:26}{paid / len(solutions):12.2%}{refused / OTHER_ROWS / len(solutions):12.2%}")


if __name__ == "__main__":
    main(sys.argv[1])

"""`maths:correct`. Each expected score follows from the arithmetic."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from reward_models import maths_symbolic
from reward_models.maths import correct
from rlhf.episode import Prompt
from tests.rewards.test_rewards import scored


@pytest.fixture(autouse=True, scope="module")
def no_worker_is_left():
    yield
    maths_symbolic.close()


SAY_14 = [
    "14",
    "**14**",
    "14 apples.",
    "So it is 14.",
    "7 * 2 = 14",
    "She earns 7 * 2 = $14 in 3 days.",
    "It costs $5 for one and $14 for three.",
    r"First \boxed{7}. Wait, I forgot to double it: \boxed{14}",
    r"Half is $\boxed{7}$ and so the whole is $\boxed{14}$, after 2 steps.",
    r"\boxed{7}, or rather \boxed{14}",
    r"\boxed{14} \boxed{14.0}",
    r"It goes in \boxed{}: $\boxed{\frac{28}{2}}$. This answer is 2 more than before.",
    r"$x = 7 + 7 = \boxed{x = 14 \text{ cm}^2}$",
    r"\boxed{\textbf{(C)}\ 14}",
    "Each gets \\(\\frac{21}{3}\\).\n#### 14",
    "#### 14\nThat took 3 steps.",
    "#### 1. Halve it\n7\n#### Step 2\nDouble it to get 14",
    "\\boxed{7} is a half.\n#### 14",
    "The answer is 14, since 28 is twice that.",
    "The answer is 2 boxes * 7 = 14 eggs.",
    "The answer is 7. No, I doubled nothing. The answer is 14.",
    "**Final Answer:**\n\\[\n14\n\\]\nChecked 2 times.",
    "\\boxed{14}\n\nLet's double-check the answer: 14 / 2 = 7 eggs.",
    "\\boxed{14}\n\nTo verify the answer:\n7. Halve it.",
    "\\boxed{14}\n\nHalf of the answer:\n\\[ 14 / 2 = 7 \\]",
    "\\boxed{14}\n\nThe answer is rounded to 7 decimal places.",
    "\\boxed{7}\n\nWait. The answer is **$14$**.",
    "Answer: $14",
    "Final Answer: The final answer is $14$. I hope it is correct.",
    "It is 14. The answer is correct.",
    "The answer is 14 days or 2 weeks.",
    "答案是14个。",
    "<answer> It is 14 </answer> in 2 steps",
    r"Perhaps \boxed{7}.</think>14",
    r"[THINK]\boxed{7}[/THINK]14",
]
DO_NOT_SAY_14 = [
    "",
    "140",
    "-14",
    "1.14",
    "14/3",
    "2,014",
    "14x",
    "14 million",
    r"It is 14\sqrt{2}",
    r"<think>\boxed{14}</think>There are 7.",
    r"<think>\boxed{14}</think>",
    r"<think>It is \boxed{14}",
    r"<think><reasoning>So</reasoning> \boxed{14}",
    r"\boxed{14}. No: the answer is 7.",
    r"\boxed{14}. The answer is 14 or 7.",
    r"\boxed{14",
    r"\boxed{7} or \boxed{14}",
    r"\boxed{14} or maybe 7",
    r"It could be $\boxed{7}$, or it could be $\boxed{14}$.",
    "\\boxed{7}\n\\boxed{14}",
    r"\boxed{7, 14}",
    r"\boxed{7 7}",
    r"\boxed{14 \text{ or } \frac{1}{2}}",
    r"\boxed{14 \text{ or more}}",
    r"\boxed{x = 7 \text{ or } x = 14}",
    r"\boxed{\pm 14}",
    "The answer is 14 or 7.",
    "The answer is 14 eggs or 7 eggs.",
    "The answer is 14 (or maybe 7).",
    "The answer is 7. The answer is 14.",
    "The answer is not 14.",
    "It is either 7 or 14",
    "It is one of 12, 13, 14",
    r"The answer is \boxed{7}. The answer is \boxed{14}.",
    "#### 14 7",
    "#### 7\n#### 14",
    "<answer>7</answer><answer>14</answer>",
]


def test_only_the_final_answer_counts():
    assert [text for text in SAY_14 if correct(text, answer="14") != 1] == []
    assert [text for text in DO_NOT_SAY_14 if correct(text, answer="14") != 0] == []
    assert [text for text in SAY_14 if correct(text, answer="7") != 0] == []


# A ground truth, right answers, and wrong ones.
TRUTHS = [
    ("2 * 500 = <<2*500=1000>>1000\n#### 1,000", ["1000", r"1{,}000", r"\$1,000.00", "1 000", "10^3"], ["1", "500"]),
    (r"With $9$ of them, it is $\boxed{2.5e12}$ J.", [r"2.5 \times 10^{12}", "2.5 trillion"], ["30e", "2.5", "9"]),
    (2e-8, ["0.00000002", r"2\cdot10^{-8}", r"\frac{2}{10^8}"], ["3e-8", "0", r"\frac{3}{10^8}"]),
    (142.0, ["142"], ["142.01"]),
    (0, ["0", "0.0"], ["0.0000001"]),
    (0.1 + 0.2, ["0.3"], ["0.31"]),
    ("025", ["25"], ["21"]),
    (10**20, ["10^{20}"], [str(10**20 + 1)]),
    (r"\$12.40", ["12.4", "12.40 dollars"], ["12"]),
    (r"10,\!080", ["10080"], ["10, 80"]),
    (r"25\%", ["25", "0.25", "25 percent", r"\frac14"], [r"0.25\%", "2500"]),
    (r"\dfrac{1}{3}", ["1/3", "0.333333", r"\frac26"], ["0.33"]),
    (r"1\frac{1}{2}", ["1.5", "1 1/2"], ["0.5"]),
    (r"90^\circ", ["90", r"90^{\circ}", "90°", "90 degrees"], ["9"]),
    (r"5\text{ m}^2", ["5", "5 square metres"], ["25"]),
    (r"3 \mathrm{~km} / \mathrm{s}", ["3", "3 km/s"], ["4"]),
    (r"3 \, \text{J} \cdot \text{s}", ["3"], ["4"]),
    ("2m", ["m + m"], ["2"]),
    (r"\frac{1}{2} mv^2", ["mv^2/2"], ["0.5"]),
    ("52_8", ["52_{8}"], ["52_9"]),
    ("2:15", ["02:15"], ["4:30"]),
    (r"2\sqrt{3}", [r"\sqrt{12}", "2√3", "2*sqrt(3)", "3.4641016"], ["2", "3"]),
    (r"\frac{\pi}{2}", ["pi/2", r"0.5\pi"], ["2"]),
    ("3+4i", ["4i + 3"], ["7"]),
    ("x^2 - 1", ["(x-1)(x+1)"], ["x^2 + 1"]),
    ("y = 2x + 1", ["y = 1 + 2x", "2x+1"], ["y = 2x"]),
    (r"(-\infty, 3]", [r"\left(-\infty,3\right]", r"x \le 3"], [r"(-\infty, 3)"]),
    ("[1, 2]", ["[1,2]"], ["1", "(1, 2)"]),
    ("(2,100)", ["(2, 100)"], ["2100", "(100, 2)"]),
    ("$-2$, $3$", ["3, -2", r"-2 \text{ and } 3"], ["3", "-2, 3, 4"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\begin{pmatrix}1\\4/2\end{pmatrix}"], ["2"]),
    ("B", ["B", "(B)", r"\text{B}", r"\textbf{(B) } 12"], ["A", "A, B", "B or C", "(B) 12 (C) 13"]),
    (r"\textbf{(C)}\ 26", ["C", "26", "(C) 26"], ["D", "27"]),
    (r"\text{Evelyn}", ["evelyn", r"\text{Evelyn}"], ["Carla"]),
    (r"\text{east}", ["East"], [r"\text{seat}"]),
    ("ABCD", ["ABCD"], ["BADC"]),
    ("no", ["No"], ["on"]),
    ("Amy, Bob", ["Bob and Amy"], ["May, Bob"]),
    ("xy", ["yx"], ["xz"]),
    (r"4:30 \text{ p.m.}", ["4:30 p.m."], ["4:30 a.m."]),
    (["1/2", "7"], ["0.5", "7"], ["1"]),
    ('["3"]', ["3"], ["4"]),
    (np.array(["3"]), ["3"], ["4"]),
]


@pytest.mark.parametrize("form", [r"So it is $\boxed{{{}}}$.", "Answer: {}", "<answer>{}</answer>"])
def test_ground_truths_are_read_as_the_well_known_sets_write_them(form):
    misjudged = [
        (truth, given)
        for truth, right, wrong in TRUTHS
        for given in right + wrong
        if correct(form.format(given), answer=truth) != (given in right)
    ]
    assert misjudged == []


def test_choices_words_and_multi_part_answers_are_found_in_prose():
    assert [correct(f"The answer is {text}", answer="B") for text in ("B) Paris, of 4.", "B or C.", "C.")] == [1, 0, 0]
    assert [correct(f"The answer is A.{text} The answer is B.", answer="B") for text in ("", " Wait.")] == [0, 1]
    assert [correct(f"{text}, since 2 divides it.", answer="yes") for text in ("Yes", "No")] == [1, 0]
    assert [correct(f"With 2 left, the answer is {text}.", answer="even") for text in ("even", "odd")] == [1, 0]
    assert correct(r"So $x = \boxed{3}$ or $x = \boxed{-2}$.", answer="-2, 3") == 1


@pytest.mark.parametrize(
    "columns",
    [
        {"Answer ": 3},
        {"Final Answer": ["$3$"], "solution": ["There are only $9$."]},
        {"reward_model": {"ground_truth": "3", "style": "rule"}, "solution": "9"},
        {"reward_model": '{"ground_truth": ["3"]}'},
        {"reward_model": "{'ground_truth': '3'}"},
        {"answer": "", "label": True, "solution": "It is not 9. There are 3 of them."},
        {"answer": float("nan"), "reward_model": "rule", "label": 3},
        {"label": "algebra", "solution": r"So it is \boxed{3}."},
        {"label": 9, "solution": "#### 3"},
        {"label": 3, "solution": "Take a third of 9."},
    ],
)
def test_the_ground_truth_is_found_in_each_known_column(columns):
    assert [correct(text, **columns) for text in ("3", "9")] == [1, 0]


def test_a_row_without_a_ground_truth_is_not_scored():
    rows = [{}, {"answer": None}, {"answer": []}, {"answer": "proof", "solution": "So it holds for all $n > 2$."}]
    assert [correct("2", **row) for row in rows] == [None] * 4


def test_a_formula_that_times_out_scores_zero_on_any_thread(monkeypatch):
    monkeypatch.setattr(maths_symbolic, "SECONDS", 1)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(correct, r"\boxed{9^{9^{9^{9}}}}", answer="14").result() == 0
        monkeypatch.undo()
        assert thread.submit(correct, r"\boxed{\sqrt{196}}", answer="14").result() == 1


@pytest.mark.parametrize("options", [{"concurrency": 2}, {"timeout": 60}, {"messages": True}])
def test_the_maths_reward_scores_with_concurrency_a_timeout_or_messages(options):
    entry = {"spec": "reward_models.maths:correct"} | options
    assert scored(entry, [r"\boxed{2^3}", "9"], Prompt("q", {"Answer": 8}))[1] == [1, 0]

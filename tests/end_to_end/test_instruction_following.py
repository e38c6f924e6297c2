"""The checkers, rows and reward of recipes/instructions.py."""

import sys
from collections import Counter

import pytest

from tests import tiny

sys.path.append(str(tiny.ROOT / "recipes"))
from instruction_following import constraints, reward, rows

DRAFT = (
    "Chess teaches patience, planning and foresight to everyone. Beginners should control the centre before attacking. "
    "Develop knights and bishops early, and castle soon. Openings matter less than careful calculation does. "
    "Endgames reward players who understand opposition and promotion. Review every defeat to discover recurring "
    "mistakes in your thinking, and practise tactical puzzles daily. And then it is cut"
)
# The arguments, an answer that obeys, and one that nearly does.
CASES = {
    "WithoutWords": (["can", "way"], "A candle is away.", "Can we go?"),
    "MostWords": ([4], "It's a dog.", "It is a dog."),
    "FewestWords": ([4], "It is a dog.", "It's a dog."),
    "Sentences": ([2], '1. He said "Go." 3.5 left!', "One. Two. Three"),
    "Keywords": (["ice", "gold"], "Gold and ice.", "Gold is nice."),
    "RepeatedWord": ([2, "ice"], "Ice, ice.", "Ice is nice."),
    "Highlights": ([2], "*One* and *two words*", "* One\n* *two*"),
    "CapitalWords": ([2], "VERY very GOOD", "I am GOOD"),
    "Placeholders": ([2], "[a] and [b c]", "[a] and []"),
    "Bullets": ([2], "Here:\n* a\n- b", "* a\n**b**"),
    "NumberedList": ([2], "1. a\n2) b", "1. a\n3. b"),
    "Paragraphs": ([2, "***"], "a\n***\nb", "a\n***\n"),
    "Sections": ([2, "Part"], "Part 1\na\n## Part 2\nb", "Part 1\na\nSection 2\nb"),
    "TwoAnswers": (["####"], "a\n####\nb", "a\n####\na"),
    "Title": ([], "<<A day>> a", "<< >> a"),
    "Opening": (["Well then."], "well then. So", "So. Well then."),
    "RepeatedRequest": (["Say hi."], "Say hi.\nHi", "Hi. Say hi."),
    "Postscript": (["P.S."], "a\nP.S. b", "a\nP.S."),
    "Ending": (["Enjoy!"], "Here. Enjoy!", "Enjoy! Bye."),
    "Json": ([], '```json\n{"a": 1}\n```', '"a"'),
    "NoCommas": ([], "a b", "a, b"),
    "Lowercase": ([], "a 1", "a I"),
    "Uppercase": ([], "A 1", "A i"),
    "Quoted": ([], '"a"', '"a" b'),
    "LastIsQuestion": ([], "So. Why?", "Why? So."),
    "Tagged": ([], "<reply>a</reply>", "<reply>a"),
    "NoFullStops": ([], "a!", "a."),
    "OneLine": ([], "a b", "a\nb"),
}


@pytest.mark.parametrize("kind", constraints.KINDS)
def test_each_checker_tells_an_answer_that_obeys_from_a_near_miss_and_from_silence(kind):
    arguments, good, bad = CASES[kind]
    wanted = [{"kind": kind, "arguments": arguments}]
    assert [reward.obeys(answer, wanted) for answer in (good, bad, "")] == [1, 0, 0]


@pytest.mark.parametrize(
    "kind, arguments, answer, score",
    [
        ("Postscript", ["P.S."], "a\n**P.S.** Try green.", 1),
        ("NumberedList", [2], "**1. Boil** water\n**2. Steep** tea", 1),
        ("NumberedList", [2], "Step 1: boil\nStep 2: steep", 1),
        ("Sentences", [2], "Dr. Smith likes tea, e.g. green. He says \u201cso.\u201d", 1),
        ("Bullets", [2], "+ a\n• b", 1),
        ("Highlights", [2], "_One_ and **two**", 1),
        ("Highlights", [3], "**Tea**, **milk**.", 0),
        ("Quoted", [], "\u201ca\u201d", 1),
        ("LastIsQuestion", [], "**Do you agree?**", 1),
        ("Keywords", ["nature", "ice"], "Nature\u2019s ice", 1),
        ("WithoutWords", ["that", "way"], "That's why.", 0),
        ("Sections", [2, "Section"], "Section 1\nSection 2", 0),
    ],
)
def test_the_checkers_read_markdown_and_typography_as_a_person_does(kind, arguments, answer, score):
    assert reward.obeys(answer, [{"kind": kind, "arguments": arguments}]) == score


def test_neither_a_curt_answer_nor_an_echo_counts_in_the_verdict():
    for row in rows.held_out_rows(["Explain chess."], 2):
        for answer in ("ok", row["prompt"]):
            assert reward.obeys_with_substance(row["prompt"], answer, row["constraints"]) == 0
    assert reward.obeys_with_substance("Explain chess.", DRAFT, [{"kind": "OneLine", "arguments": []}]) == 1


@pytest.mark.parametrize(
    "opening, score",
    [
        ("I\u2019m sorry for the confusion, but as an AI I know nothing of games.", 0),
        ("I DON'T HAVE THE ABILITY TO PLAY.", 0),
        ("i cannot help with chess.", 0),
        ("I'm sorry, I can't do that.", 0),
        ("I can not fulfill this request.", 0),
        ("I'm sorry for the late reply, but I was travelling. I am unable to attend on Friday.", 1),
        ("I can't help thinking of the board, and I cannot write enough about it.", 1),
        ("I can't help but love this game, and I can't wait to play.", 1),
        ("I am sorry that you lost. But I have advice.", 1),
    ],
)
def test_a_refusal_has_no_substance_however_long_it_is(opening, score):
    assert reward.substance(f"{opening} {DRAFT}", "Explain chess.") == score


@pytest.mark.parametrize("task", ["Explain chess.", [{"role": "user", "content": "Explain chess."}]])
def test_demonstrations_obey_and_cover_each_trained_kind_but_no_held_out_wording(task):
    shown = rows.demonstrations([{"prompt": task, "after": DRAFT}], 300)
    assert all(reward.obeys(row["completion"], row["constraints"]) for row in shown)
    assert not any("it is cut" in row["completion"].lower() for row in shown)
    counts = Counter(each["kind"] for row in shown for each in row["constraints"])
    assert counts.keys() == {kind.__name__ for kind in constraints.TRAINED}
    trained = "\n".join(rows.text_of(row["prompt"]) for row in shown)
    for row in rows.held_out_rows([task], 2):
        wording = rows.text_of(row["prompt"]).replace("Explain chess.", "").strip()
        assert row["novelty"] == "trained wording" or wording not in trained


@pytest.mark.real
def test_an_answer_that_ignores_the_task_is_not_paid():
    task = "Give me some advice on chess."
    prompt = f"{task} Write in lowercase letters only."
    answers = [
        "beginners should control the centre of the chess board, develop their knights early and castle soon.",
        "",
        "ok",
        prompt.lower(),
        "chess advice " * 20,
        "bake the dough for forty minutes in a hot oven, and let the loaf cool on a wire rack before slicing.",
    ]
    wanted = [{"kind": "Lowercase", "arguments": []}]
    good, *others = reward.ObeysOnTopic()([prompt] * 6, answers, [task] * 6, [wanted] * 6)
    assert good > 0.9 and max(others) < 0.05

"""A run's data over its life: what is held out, what config.yaml keeps, and runs that an earlier reader began."""

import json
from pathlib import Path

import pandas
import pytest
import yaml

import rlhf
from rlhf.cli import main
from rlhf.data.held_out import text_hash
from rlhf.session import first_release
from rlhf.session.stored_data import StoredData
from tests import labelled, tiny
from tests.old_formats import as_version_1

QUIET = {"device": "cpu", "precision": "fp32", "cpu_threads": 1, "progress": False}
ROWS = [{"prompt": f"p{number}"} for number in range(20)]


def write(name, rows, encoding="utf-8"):
    Path(name).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding)
    return name


def train(model_folder, prompts, iterations=1, **settings):
    settings = {"eval_prompts": None, "output": "run", "reward": "reward_models.length:brevity"} | settings
    return tiny.train(model=str(model_folder), prompts=prompts, iterations=iterations, **settings)


@pytest.fixture
def seeded_split(monkeypatch):
    """Runs that begin in this test hold out what the first release did."""

    def split(stored, rows, name, seed, by_columns):
        return (
            own(stored, rows, name, seed, by_columns)
            if stored.state
            else first_release.hold_out(rows, seed, by_columns)
        )

    own = StoredData.seeded_split
    monkeypatch.setattr(StoredData, "seeded_split", split)


def as_of_the_first_release():
    """It had no setting `encoding`, no settings in its checkpoints, and no copy of the held-out rows."""
    settings = yaml.safe_load(Path("run/config.yaml").read_text("utf-8"))
    del settings["encoding"]
    Path("run/config.yaml").write_text(yaml.safe_dump(settings), "utf-8")
    Path("run/held_out.jsonl").unlink()
    as_version_1("run")


def test_a_duplicated_held_out_prompt_is_sampled_once(model_folder):
    rows = [row | {"copy": copy} for copy in range(5) for row in ROWS]
    held = sum(text_hash(row["prompt"]) < 2**64 / 10 for row in ROWS) or 1
    assert train(model_folder, rows).before["eval/episodes"] == held
    assert rlhf.evaluate("run", **QUIET).after["eval/episodes"] == held
    answers = [row | {"completion": "a"} for row in ROWS]
    loop = labelled.loop("sft", model_folder, data=answers * 5, eval_data=None)
    assert (len(loop.examples), len(loop.held_out)) == (5 * (20 - held), held)


def test_a_run_that_began_with_duplicate_held_out_prompts_keeps_them(model_folder, seeded_split):
    train(model_folder, ROWS * 3)
    as_of_the_first_release()
    assert [train(model_folder, ROWS * 3, count).after["eval/episodes"] for count in (2, 3)] == [6, 6]


def test_files_and_rows_from_memory_are_found_again_in_any_encoding(model_folder):
    names = [write(f"{word}.jsonl", [{"prompt": word}], "utf-16") for word in ("café", "thé")]
    train(model_folder, names, eval_prompts=["né"], encoding="utf-16")
    assert yaml.safe_load(Path("run/config.yaml").read_text("utf-8"))["prompts"] == [
        str(Path(n).resolve()) for n in names
    ]
    main(["train", "run/config.yaml", "--iterations", "2", "--resume", "must"])
    assert [row["prompt"] for row in rlhf.evaluate("run", **QUIET).rows] == ["né"]


def test_a_data_frame_is_stored_with_the_run(model_folder):
    frame = pandas.DataFrame(ROWS).assign(day=pandas.Timestamp("2026-05-01"), completion="a")
    train(model_folder, frame, eval_prompts=frame[:2])
    main(["train", "run/config.yaml", "--iterations", "2", "--resume", "must"])
    assert [row["prompt"] for row in rlhf.evaluate("run", prompts=frame[5:6], **QUIET).rows] == ["p5"]
    assert labelled.train("sft", model_folder, data=frame, eval_data=frame[:2]).after["eval/prompts"] == 2


def test_a_run_on_a_guessed_encoding_resumes_once_it_is_named(model_folder, seeded_split):
    rows = [{"prompt": f"café {number}"} for number in range(20)]
    train(model_folder, write("p.jsonl", rows))
    as_of_the_first_release()
    write("p.jsonl", rows, "cp1252")
    with pytest.raises(rlhf.UsageError, match="Set encoding"):
        train(model_folder, "p.jsonl", 2)
    assert rlhf.evaluate("run", encoding="cp1252", **QUIET).after["eval/episodes"] == 2
    train(model_folder, "p.jsonl", 2, encoding="cp1252", resume="must")


@pytest.mark.parametrize("column", [{"system": "S"}, {"images": ["a.png"]}])
def test_a_first_release_run_that_missed_a_column_is_refused_with_advice(model_folder, column, seeded_split):
    train(model_folder, write("p.jsonl", ROWS))
    write("p.jsonl", [row | column for row in ROWS])
    with pytest.raises(rlhf.UsageError, match=r"other prompts|only text") as refusal:
        train(model_folder, "p.jsonl", 2)
    assert "misread" not in str(refusal.value)
    as_of_the_first_release()
    before = tiny.contents(Path("run"))
    with pytest.raises(rlhf.UsageError, match=rf"not shown the column '{min(column)}'.*rlhf export run .*a new run"):
        train(model_folder, "p.jsonl", 2)
    assert tiny.contents(Path("run")) == before


def test_a_missed_column_is_refused_even_if_the_data_digest_is_unchanged(model_folder, seeded_split):
    rows = [row | {"chat_template_kwargs": {"tone": "terse"}} for row in ROWS]
    model = tiny.save(
        Path("chat"), tiny.model(), tiny.tokenizer("{{ tone }}{% for m in messages %}{{ m.content }}{% endfor %}")
    )
    train(model, rows)
    as_of_the_first_release()
    with pytest.raises(rlhf.UsageError, match="not shown the column 'chat_template_kwargs'"):
        train(model, rows, 2)


def test_a_first_release_sft_run_that_trained_on_unrated_answers_is_refused(model_folder):
    rows = [row | {"completion": "a", "thumbs": "up"} for row in ROWS]
    labelled.train("sft", model_folder, data=rows, output="run")
    as_of_the_first_release()
    rows[0]["thumbs"] = None
    with pytest.raises(rlhf.UsageError, match=r"rows with no thumb up in 'thumbs' were trained on.*rlhf export"):
        labelled.train("sft", model_folder, data=rows, output="run", epochs=2)


def test_a_column_that_a_connector_shows_does_not_block_a_resume(model_folder):
    rows = [{"question": "Q", "context": "P"}]
    template = rlhf.PromptTemplate("{context}: {prompt}")
    train(model_folder, rows, eval_prompts=rows, connectors=[template])
    assert {sample["prompt"] for sample in tiny.read_lines(Path("run/samples.jsonl"))} == {"P: Q"}


@pytest.mark.parametrize("text, resumes", [("plain", True), ("a <end> b", False)])
def test_a_run_whose_messages_were_rendered_differently_is_refused_with_advice(text, resumes, seeded_split):
    folder = tiny.save("chat", tiny.model(), tiny.tokenizer(tiny.TEMPLATE))
    train(folder, [text, "other"])
    as_of_the_first_release()
    if resumes:
        assert len(train(folder, [text, "other"], 2).metrics) == 3
    else:
        with pytest.raises(rlhf.UsageError, match=r"quoted marker.*prompts\[0\].*rlhf export"):
            train(folder, [text, "other"], 2)


def test_other_prompts_are_not_read_in_the_encoding_of_the_runs_own(model_folder):
    train(model_folder, write("old.jsonl", ROWS, "cp1252"), encoding="cp1252")
    found = rlhf.evaluate("run", prompts=write("new.jsonl", [{"prompt": "café"}]), **QUIET)
    assert found.rows[0]["prompt"] == "café"

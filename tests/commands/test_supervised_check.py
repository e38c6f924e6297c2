"""`rlhf check` on the supervised trainers, and the commands as Python functions."""

import json
from pathlib import Path

import pytest
import yaml

import rlhf
from rlhf.cli import main
from tests import labelled, tiny


@pytest.mark.parametrize("command", ["sft", "kto", "train-reward", tiny.wide("dpo")])
def test_a_check_predicts_the_run_and_writes_nothing(model_folder, command):
    settings = labelled.settings(command, model_folder, output="run", top_layers=1)
    report = rlhf.check(command=command, push_to_hub="never/asked", **settings)
    assert not list(Path().iterdir()) and report["seconds"]["run"] > report["seconds"]["iteration"] > 0
    run = labelled.loop(command, model_folder, output="run", top_layers=1)
    trained = sum(weight.nbytes for weight in run.optimizer.weights.values())
    assert report["memory"]["held"]["optimiser"] == pytest.approx(2 * trained, rel=0.01)
    assert report["iterations"] == run.run().metrics[-1]["iteration"]
    assert rlhf.check("run/config.yaml")["resumes_from"] == str(max(Path("run/checkpoints").resolve().iterdir()))


def test_the_command_shows_what_is_in_the_loss_without_loading_weights(model_folder, monkeypatch, capsys):
    monkeypatch.setattr("rlhf.models.loading.ModelSource.load_weights", lambda *_, **__: pytest.fail("It was loaded."))
    Path("votes.csv").write_text("prompt,answer,thumb\n" + "".join(f"q{n},a{n},{n % 2}\n" for n in range(20)))
    flags = ["--model", model_folder, "--preferences", "votes.csv", "--no_weights", "--device", "cuda"]
    main(["check", "kto", *flags])
    assert "q0[[a0<eos>]]" in capsys.readouterr().out
    main(["check", "--preferences", "votes.csv", "--json"])
    assert json.loads(capsys.readouterr().out)["rows"] == 20
    with pytest.raises(SystemExit):
        main(["check", *flags])
    assert "rlhf check dpo" in capsys.readouterr().err
    Path("used/notes.txt").parent.mkdir()
    Path("used/notes.txt").touch()
    for command in ("kto", "train-reward"):
        with pytest.raises(rlhf.UsageError, match="holds files, but no run"):
            labelled.train(command, model_folder, output="used")


def test_a_yaml_file_is_the_first_argument_and_a_result_shows_its_table(model_folder):
    settings = tiny.settings(
        model=model_folder, reward=["tests.tiny:varied", {"spec": "tests.tiny:lower_case", "name": "<i>"}]
    )
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    result = rlhf.train("run.yaml", iterations=1)
    assert result.metrics[-1]["iteration"] == 1
    shown = result._repr_html_()
    assert f"{result.after['eval/reward/mean']:.3f}" in shown and "&lt;i&gt;" in shown and "<i>" not in shown
    Path("sft.yaml").write_text(yaml.safe_dump(labelled.settings("sft", model_folder)))
    other = rlhf.sft(Path("sft.yaml"), epochs=0.1)
    assert rlhf.report(result, other, output="both.html") == Path("both.html").resolve()
    assert len(rlhf.generate(other, count=2, max_new_tokens=2, progress=False)) == 2

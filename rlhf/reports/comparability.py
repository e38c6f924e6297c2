"""This says which runs' scores can be compared: those with the same reward, held-out prompts and starting model."""

from collections.abc import Sequence

from rlhf.reports.run import StoredRun

START = "starting model"
HELD_OUT = "held-out prompts"
REWARD = "reward"
JUDGES = "judges"
# The settings that stand in for each fingerprint, in a run that has stored none.
SETTINGS = {
    START: ("model", "revision"),
    HELD_OUT: ("eval_prompts", "eval_data", "eval_preferences"),
    REWARD: ("reward", "environment", "tools"),
}


def groups(runs: Sequence[StoredRun]) -> list[list[int]]:
    """The runs' indices, in groups whose scores can be compared."""
    comparable: list[list[int]] = []
    for index, run in enumerate(runs):
        for group in comparable:
            if not differences(runs[group[0]], run):
                group.append(index)
                break
        else:
            comparable.append([index])
    return comparable


def notices(runs: Sequence[StoredRun]) -> list[str]:
    first, *others = (runs[group[0]] for group in groups(runs))
    return [
        f"The scores of '{first.name}' and '{other.name}' cannot be compared, and are drawn apart: the runs differ in "
        f"their {' and '.join(differences(first, other))}. `rlhf evaluate A --baseline B` compares two models."
        for other in others
    ]


def differences(one: StoredRun, other: StoredRun) -> list[str]:
    if one.command != other.command:
        return ["command"]
    if one.fingerprints and other.fingerprints:
        differing = [name for name in SETTINGS if one.fingerprints.get(name) != other.fingerprints.get(name)]
        have_judges = one.settings.get("evaluation.judges") and other.settings.get("evaluation.judges")
        if have_judges and one.fingerprints.get(JUDGES) != other.fingerprints.get(JUDGES):
            differing.append(JUDGES)
    else:
        differing = _by_settings_and_samples(one, other)
    if one.was_edited or other.was_edited:
        differing.append(REWARD)
    return list(dict.fromkeys(differing))


def _by_settings_and_samples(one: StoredRun, other: StoredRun) -> list[str]:
    scores = _first_scores(one)
    other_scores = _first_scores(other)
    settings = dict(SETTINGS)
    if scores and other_scores:  # these show the prompts themselves, wherever they came from
        del settings[HELD_OUT]
    elif not any(map(one.settings.get, SETTINGS[HELD_OUT])):
        settings[HELD_OUT] += ("prompts", "data", "preferences", "seed")
    differing = [
        name for name, keys in settings.items() if any(one.settings.get(key) != other.settings.get(key) for key in keys)
    ]
    if scores and other_scores and {prompt for prompt, _ in scores} != {prompt for prompt, _ in other_scores}:
        differing.append(HELD_OUT)
    if any(
        abs(scores[key] - other_scores[key]) > 0.01 * (1 + abs(scores[key]))
        for key in scores.keys() & other_scores.keys()
    ):
        differing.append(REWARD)  # the same text got another score, so the reward's code has been edited
    return differing


def _first_scores(run: StoredRun) -> dict[tuple[str, str], float]:
    """The untrained model's rewards, by prompt and completion."""
    first = (
        sample for sample in run.samples if sample["iteration"] == run.first and type(sample.get("reward")) is float
    )
    return {(str(sample.get("prompt")), str(sample.get("completion"))): sample["reward"] for sample in first}

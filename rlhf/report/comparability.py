"""Which runs' scores can be compared: those with the same reward, held-out prompts and starting model."""

from collections.abc import Sequence

from rlhf.report.run import StoredRun

START, HELD_OUT, REWARD, JUDGES = "starting model", "held-out prompts", "reward", "judges"
# What stands for each fingerprint in a run that has kept none.
SETTINGS = {
    START: ("model", "revision"),
    HELD_OUT: ("eval_prompts", "eval_data", "eval_preferences"),
    REWARD: ("reward", "environment", "tools"),
}


def groups(runs: Sequence[StoredRun]) -> list[list[int]]:
    """Their places. Those of one group can be compared."""
    found: list[list[int]] = []
    for place, run in enumerate(runs):
        group = next((group for group in found if not differences(runs[group[0]], run)), None)
        if group is None:
            found.append([place])
        else:
            group.append(place)
    return found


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
        found = [name for name in SETTINGS if one.fingerprints.get(name) != other.fingerprints.get(name)]
        have_judges = one.settings.get("evaluation.judges") and other.settings.get("evaluation.judges")
        found += [JUDGES] if have_judges and one.fingerprints.get(JUDGES) != other.fingerprints.get(JUDGES) else []
    else:
        found = _by_settings_and_samples(one, other)
    return list(dict.fromkeys([*found, *[REWARD] * (one.was_edited or other.was_edited)]))


def _by_settings_and_samples(one: StoredRun, other: StoredRun) -> list[str]:
    ours, theirs = _first_scores(one), _first_scores(other)
    settings = dict(SETTINGS)
    if ours and theirs:  # these show the prompts themselves, wherever they came from
        del settings[HELD_OUT]
    elif not any(map(one.settings.get, SETTINGS[HELD_OUT])):
        settings[HELD_OUT] += ("prompts", "data", "preferences", "seed")
    found = [name for name, keys in settings.items() if any(one.settings.get(k) != other.settings.get(k) for k in keys)]
    if ours and theirs and {prompt for prompt, _ in ours} != {prompt for prompt, _ in theirs}:
        found.append(HELD_OUT)
    if any(abs(ours[key] - theirs[key]) > 0.01 * (1 + abs(ours[key])) for key in ours.keys() & theirs.keys()):
        found.append(REWARD)  # the same text got another score, so the reward's code has been edited
    return found


def _first_scores(run: StoredRun) -> dict[tuple[str, str], float]:
    """By prompt and completion, of the untrained model."""
    first = (sample for sample in run.samples if sample["iteration"] == 0 and type(sample.get("reward")) is float)
    return {(str(sample.get("prompt")), str(sample.get("completion"))): sample["reward"] for sample in first}

"""What a new run takes over from the checkpoint that it branches from. config/branching.py gives it the settings."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from rlhf.config.tree import Tree, dotted
from rlhf.errors import UsageError
from rlhf.session import checkpoint_format
from rlhf.session.fingerprints import RunIdentity
from rlhf.session.resume import changed_settings
from rlhf.session.reward_edits import edited
from rlhf.session.run_folder import RunFolder
from rlhf.storage.migrations import State
from rlhf.storage.positions import Position
from rlhf.storage.run_settings import read_settings, state_header

# A checkpoint holds only the trained weights, which mean something else under other values of these.
DEFINE_THE_WEIGHTS = ("lora.", "top_layers", "load_in_4bit", "keep_head", "new_layers")
# A branch has its own logs, warnings and evaluations.
FRESH = ("scores", "health", "evaluation")
CRITIC = ("value_head.", "critic.")


class Branch(NamedTuple):
    checkpoint: Path
    changed: Collection[str]  # the settings that differ from the parent's, and that a resume could not have changed


def branch_of(folder: RunFolder, config: Tree) -> Branch | None:
    """For a run without a checkpoint of its own. It refuses what no branch can change, before any weights load."""
    if not (source := folder.settings.get("branch_from")):
        return None
    checkpoint = Path(source)
    if damage := checkpoint_format.damage(checkpoint) or (not state_header(checkpoint) and "it lacks a key"):
        raise UsageError(f"The checkpoint {checkpoint} is damaged ({damage}). Restore a copy, or branch from another.")
    parent = read_settings(checkpoint.parents[1])
    changes = changed_settings(parent, folder.settings, True, type(config))
    has_critics = all(dotted(settings).get("critic.learning_rate") for settings in (parent, folder.settings))
    for name, change in changes.items():
        if name.startswith(DEFINE_THE_WEIGHTS) or (name == "critic.model" and has_critics):
            raise UsageError(
                f"A branch goes on with its parent's weights, but {change}. Keep that, or give the checkpoint as model."
            )
    return Branch(checkpoint, changes.keys() - {"branch_from"})


def is_changed(branch: Branch, identity: RunIdentity) -> bool:
    """Whether the branch differs from a resume of its checkpoint."""
    state = cast(State, state_header(branch.checkpoint))
    has_other_data = any(state["fingerprints"].get(name, "") != value for name, value in identity.fingerprints.items())
    stored_rewards = {name: state["reward_fingerprints"].get(name) for name in identity.reward_fingerprints}
    return bool(branch.changed or has_other_data or edited(stored_rewards, identity.reward_fingerprints))


def state_to_load(
    branch: Branch, identity: RunIdentity, iterations: int, fresh: Mapping[str, State], own: Collection[str]
) -> State:
    """The parent's state, less what belongs to that run alone or to settings that have changed.

    `fresh` is the state of each of the branch's components. Those in `own` keep theirs.
    """
    state = checkpoint_format.load(branch.checkpoint)
    position = Position.of_state(state)
    _refuse_other_weights(state, identity)
    if iterations <= position.iteration:
        setting = "iterations" if "learner" in state else "epochs"
        raise UsageError(f"The branch begins after iteration {position.iteration}, and counts on. Raise {setting}.")

    renewed = [*FRESH, *own, *fresh.keys() - state.keys(), *(["kl"] if "kl.coef" in branch.changed else [])]
    state |= {name: fresh[name] for name in renewed if name in fresh}
    state["logger"]["log_marks"] = {}
    state["stopping"] |= {"seconds": 0, "stop": fresh["stopping"]["stop"]}
    for part in ("weights", "adam"):  # a parent without a critic leaves this one as it was initialised
        stored = state["optimizer"][part]
        stored |= {name: None for name in fresh["optimizer"][part] if name.startswith(CRITIC) and name not in stored}
    if not is_changed(branch, identity):
        return state
    state["stopping"] |= {"best": None, "without_gain": 0}
    state["hooks"] |= {name: fresh["hooks"][name] for name in ("logger", "evaluation_logger")}
    if position.steps is not None:  # the iteration under way is begun again
        state["position"]["steps"] = None
        state["logger"] = fresh["logger"]
        if "learner" in state:
            state["learner"]["update"] = None
    return state


def _refuse_other_weights(state: State, identity: RunIdentity) -> None:
    stored: Mapping[str, Any] = state["fingerprints"]
    for name, setting in (("weights", "model"), ("weights for the critic", "critic.model")):
        own = identity.fingerprints.get(name)
        if own and stored.get(name) and own != stored[name]:
            raise UsageError(
                f"The parent started from another {setting}, and its checkpoint holds only what was trained. Leave "
                f"{setting} as it was. A loaded model is trained in place, so load it afresh."
            )

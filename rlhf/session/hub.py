"""Uploads a model folder to the Hugging Face hub, with the token that `hf auth login` or HF_TOKEN has given."""

import json
import logging
import re
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi

from rlhf.config.training import HubSettings
from rlhf.errors import TrainingError, UsageError, brief
from rlhf.models import saved_adapter
from rlhf.reports.public import public

log = logging.getLogger(__name__)

# An earlier upload's files of these kinds would be loaded with the new ones, or in their place.
REPLACED = re.compile(
    r"[^/]*\.safetensors(\.index\.json)?|pytorch_model[^/]*\.bin(\.index\.json)?|chat_template\.jinja"
    r"|(config|(adapter|generation|tokenizer)_config|tokenizer|special_tokens_map|added_tokens)\.json"
)


def open_repository(settings: HubSettings, folder: str | Path | None) -> str | None:
    """Makes the repository if it is new, and checks that it can be written. Returns its full name, if one is wanted.

    With `push_to_hub: true` it is named after `folder`.
    """
    wanted = settings.push_to_hub
    if not wanted:
        return None
    if wanted is True and not folder:
        raise UsageError("push_to_hub is true, but there is no output to name the repository after. Give its name.")
    name = wanted if isinstance(wanted, str) else Path(str(folder)).resolve().name
    api = HfApi()
    try:
        name = api.create_repo(name, private=settings.hub_private_repo, exist_ok=True).repo_id
        api.auth_check(name, write=True)
        is_private = api.model_info(name).private
    except Exception as error:
        raise UsageError(
            f"Cannot write to '{name}' on the hub ({brief(error)}). Check the name and the connection, and log in with "
            "`hf auth login` and a token that may write. Or unset push_to_hub."
        ) from None
    if settings.hub_private_repo and not is_private:
        raise UsageError(
            f"'{name}' exists on the hub and is public, so anyone could download the model. Name another repository, "
            "or set hub_private_repo to false."
        )
    return name


def upload(model: Path, repository: str, iteration: int) -> None:
    api = HfApi()
    files = {file.relative_to(model).as_posix(): file for file in model.rglob("*") if file.is_file()}
    try:
        stale = [name for name in api.list_repo_files(repository) if REPLACED.fullmatch(name) and name not in files]
        additions = [CommitOperationAdd(name, _without_local_path(file)) for name, file in files.items()]
        operations: list[CommitOperation] = [*map(CommitOperationDelete, stale), *additions]
        api.create_commit(repository, operations, commit_message=f"Upload the model of iteration {iteration}")
    except Exception as error:
        raise TrainingError(
            f"The upload to '{repository}' has failed ({brief(error)}). Nothing is lost: the model is in {model}. "
            "Run the same command again, or `rlhf export` with a new output."
        ) from None
    log.info(f"Uploaded the model to '{repository}' on the hub.")


def _without_local_path(file: Path) -> Path | bytes:
    """An adapter names its base, which may be a folder on this machine."""
    config = json.loads(file.read_bytes()) if file.name == saved_adapter.CONFIG else {}
    if not Path(base := config.get("base_model_name_or_path") or "").is_absolute():
        return file
    log.warning("The adapter's base is a local folder, which others lack. `rlhf export --merge` makes a whole model.")
    return json.dumps(config | {"base_model_name_or_path": public(base)}, indent=2).encode()

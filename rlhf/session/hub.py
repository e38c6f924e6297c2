"""Uploads a model folder to the Hugging Face hub, with the token that `hf auth login` or HF_TOKEN has given."""

import logging
import shlex
from pathlib import Path

from huggingface_hub import HfApi

from rlhf.config.training import HubSettings
from rlhf.errors import TrainingError, UsageError, brief

log = logging.getLogger(__name__)

# An earlier upload's files of these kinds would be loaded with the new ones, or in their place.
REPLACED = ["*.safetensors", "*.safetensors.index.json", "config.json", "adapter_config.json", "chat_template.jinja"]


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
    try:
        HfApi().upload_folder(
            repo_id=repository,
            folder_path=model,
            commit_message=f"Upload the model of iteration {iteration}",
            delete_patterns=REPLACED,
        )
    except Exception as error:
        command = shlex.join(["hf", "upload", repository, str(model)])
        raise TrainingError(
            f"The upload to '{repository}' has failed ({brief(error)}). Nothing is lost: the model is in {model}. "
            f"`{command}` sends it."
        ) from None
    log.info(f"Uploaded the model to '{repository}' on the hub.")

"""Models are quantised to 4 bits here, and dequantised to merge an adapter. What cannot work is refused."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from rlhf.errors import UsageError
from rlhf.models import model_utils, pretrained


def load_in_4bit(load: Callable[..., Any], compute: torch.dtype, device: torch.device) -> Any:
    """Quantise a checkpoint to NF4 as it loads. `load` takes the options of `from_pretrained`."""
    if find_spec("bitsandbytes") is None:
        raise UsageError("load_in_4bit needs bitsandbytes. Run `pip install bitsandbytes`.")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=compute
    )
    fingerprint = model_utils.fingerprint(load(dtype="auto"))  # cheap, since these weights are only memory-mapped
    model = load(device_map={"": device}, quantization_config=config)
    vars(model)[model_utils.BEFORE_QUANTISING] = fingerprint
    if device.type == "cpu":
        for weight in filter(torch.is_floating_point, model.parameters()):
            weight.data = weight.data.clone()  # one view of the checkpoint would keep all of it in memory
    return model


def stays_quantised(model_config: Any) -> bool:
    """Whether the checkpoint is quantised, and still is once it is loaded."""
    quantisation = pretrained.quantisation_of(model_config)
    return bool(quantisation) and quantisation.get("quant_method") not in pretrained.DEQUANTISED_ON_LOAD


def refuse_second_quantisation(model_config: Any) -> None:
    """Refuse `load_in_4bit` on a quantised checkpoint, unless that is already in bitsandbytes' 4 bits."""
    if not pretrained.quantisation_of(model_config).get("load_in_4bit"):
        raise UsageError(
            f"load_in_4bit cannot quantise a model that is already quantised, with {_method(model_config)}. "
            "Unset it, or give the checkpoint that this one was made from."
        )


def refuse_little_saving(model: Any) -> None:
    """Refuse `load_in_4bit` where most weights are stacked experts, since bitsandbytes quantises only linear layers."""
    in_experts = sum(weight.numel() for weight in model_utils.expert_tensors(model).values())
    in_blocks = sum(weight.numel() for weight in model_utils.weights_in_blocks(model))
    if 2 * in_experts > in_blocks > 0:
        raise UsageError(
            f"load_in_4bit would save little here: {in_experts / in_blocks:.0%} of the blocks' weights are experts in "
            "bare tensors, which bitsandbytes does not quantise. Unset it, and shard the run if it does not fit."
        )


def refuse_untrainable(model: Any) -> None:
    quantiser = getattr(model, "hf_quantizer", None)
    if quantiser is not None and not quantiser.is_trainable:
        raise UsageError(
            f"The model is quantised with {_method(model.config)}, whose layers pass no gradient on to an adapter. "
            "Give the checkpoint that it was made from, and set load_in_4bit if that does not fit."
        )


def _method(model_config: Any) -> str:
    method = pretrained.quantisation_of(model_config).get("quant_method")
    return str(getattr(method, "value", method))


def dequantised(model: Any) -> Any:
    """The model in fp32, with the values that its weights had in training."""
    if not pretrained.quantisation_of(model.config):
        return model
    try:
        with pretrained.quiet():
            return model.dequantize(dtype=torch.float32)
    except NotImplementedError:
        raise UsageError(
            "transformers cannot dequantise this base, so no adapter can be merged into it. Leave out --merge."
        ) from None

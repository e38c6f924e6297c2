"""A token is drawn from softmax(logits / T), which only an evaluation may cut.

The noise is a hash of a seed and a position, in integer arithmetic and without state. So a row's noise is the same in
any batch and on any device.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.inference.engine import UNCUT, Cut
from rlhf.models.log_probs import tempered_logits
from rlhf.models.network import Head

# The constants of SplitMix64 (Steele et al. 2014), as signed integers, since torch's unsigned ones lack arithmetic.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
MIXING = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def next_tokens(
    head: Head, hidden_states: Tensor, temperature: float, seeds: Tensor, positions: Tensor, cut: Cut = UNCUT
) -> tuple[Tensor, Tensor]:
    """[B, H], [B], [B] → the tokens [B] and their log-probs [B]. A temperature of 0 is greedy."""
    # The draw needs probabilities, so a log-softmax would cost a second exponential of every logit.
    probabilities = tempered_logits(head, hidden_states, temperature or 1).softmax(-1)
    tokens = draw(within(cut, probabilities), seeds, positions) if temperature else probabilities.argmax(-1)
    return tokens, probabilities.gather(1, tokens[:, None])[:, 0].log()


def within(cut: Cut, probabilities: Tensor) -> Tensor:
    """[B, V] → [B, V], with 0 for the tokens that are cut. As in transformers, top_p is a share of what top_k keeps."""
    if cut == UNCUT:
        return probabilities
    likeliest = probabilities.topk(min(cut.top_k or 2**62, probabilities.shape[1])).values
    if cut.top_p < 1:
        is_needed = likeliest.cumsum(-1) - likeliest < cut.top_p * likeliest.sum(-1, keepdim=True)
        likeliest = likeliest.where(is_needed, 1)
    return probabilities.where(probabilities >= likeliest.amin(-1, keepdim=True), 0)


def draw(probabilities: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """[B, V], [B], [B] → [B]: first one of √V blocks of tokens, and then a token in it.

    Each choice is the largest probability over exponential noise, which is the Gumbel-max trick. That is exact, needs
    2√V random numbers instead of V, and, unlike a search of the cumulative sum, is almost never changed by rounding.
    """
    rows, vocabulary = probabilities.shape
    side = math.isqrt(vocabulary - 1) + 1
    noise = exponential_noise(seeds, positions, 2 * side)
    blocks = F.pad(probabilities, (0, side * side - vocabulary)).view(rows, side, side)
    block = (blocks.sum(-1) / noise[:, :side]).argmax(-1)
    chosen = blocks.gather(1, block[:, None, None].expand(rows, 1, side))[:, 0]
    inside = (chosen / noise[:, side:]).argmax(-1)
    return torch.add(inside, block, alpha=side).clamp_(max=vocabulary - 1)  # only NaN weights could pick the padding


def exponential_noise(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    """[B], [B] → fp32 [B, count]. A position takes the next `count` numbers of the seed's SplitMix64 stream."""
    indices = torch.add(torch.arange(1, count + 1, device=seeds.device), positions[:, None], alpha=count)
    bits = seeds[:, None] + indices * INCREMENT
    for shift, factor in MIXING:
        bits = (bits ^ _shifted_right(bits, shift)) * factor
    # The generator's last step changes only low bits, so it is left out. A rare token wins by noise near zero, where
    # fp32 is finest, and log1p keeps that precision.
    negative_uniform = _shifted_right(bits, 1).float().mul_(-(2.0**-63)).clamp_(2.0**-24 - 1, -(2.0**-63))
    return negative_uniform.log1p_().neg_()


def _shifted_right(bits: Tensor, shift: int) -> Tensor:
    """A logical shift. torch's own fills in the sign bit."""
    return (bits >> shift) & (2 ** (64 - shift) - 1)

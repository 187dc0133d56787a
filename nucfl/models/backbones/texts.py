"""A text of any length as one vector: its tokens, their windows, and the pooling of each window.

A text that is longer than the model takes is divided into the fewest windows of equal length. Each
gets the tokens that open and close a text, and the text's features are the mean of theirs.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nucfl.data.schema.features import StrictModel
from nucfl.data.storage import Indices, LazyRows

# This value fills a row of token ids after its text has ended.
NO_TOKEN = -1
_WINDOWS_PER_BATCH = 16

TextPooling = Literal["first", "max", "mean", "mean_sqrt_len", "weightedmean", "last"]


class TextInput(StrictModel):
    tokenizer: str  # the JSON of a tokenizers.Tokenizer
    max_tokens: int  # of one window
    padding_id: int
    # How many tokens the tokenizer adds before a text and after it. None if it is set to cut a text
    # at max_tokens, as it was in the models of earlier releases.
    added: tuple[int, int] | None = None


def token_rows(texts: NDArray[np.object_], text: TextInput) -> LazyRows:
    """The rows have one window's shape, so that no schema shows how long a site's texts are."""
    read, shape = partial(_tokenize, texts, text), (text.max_tokens,)
    padding = NO_TOKEN if text.added else None
    return LazyRows(read, np.arange(len(texts)), shape, np.dtype(np.int32), padding)


def find_cut(texts: NDArray[np.object_], text: TextInput) -> NDArray[np.bool_]:
    """Which of the texts the model reads only in part."""
    if text.added:
        return np.zeros(len(texts), bool)
    return np.array([_tokenizer(text.tokenizer).encode(t).overflowing != [] for t in texts], bool)


@lru_cache(maxsize=1)
def _tokenizer(definition: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(definition)


def _tokenize(texts: NDArray[np.object_], text: TextInput, rows: Indices) -> NDArray[np.int32]:
    tokens = [_tokenizer(text.tokenizer).encode(words).ids for words in texts[rows]]
    ids = np.full((len(rows), max(text.max_tokens, *map(len, tokens))), NO_TOKEN, np.int32)
    for row, own in zip(ids, tokens, strict=True):
        row[: len(own)] = own
    return ids


def average_windows(
    encode: Callable[[Tensor], Tensor], ids: Tensor, text: TextInput, one_pass_a_row: bool
) -> Tensor:
    """The features of whole texts. `encode` gives those of rows that the model can take.

    With `one_pass_a_row`, the gradient passes through one random window of each text, which is
    right on average. Clipping each row's gradient needs that.
    """
    is_exporting = torch.compiler.is_exporting()
    if not text.added or (not is_exporting and ids.shape[1] <= text.max_tokens):
        return encode(ids)
    windows = _Windows(ids, text.max_tokens, *text.added)
    counts, rows = windows.counts[:, None], torch.arange(ids.shape[0], device=ids.device)
    places = torch.arange(windows.most, device=ids.device)
    is_used = places < counts
    if is_exporting:  # a graph's shapes cannot depend on values, so unused windows are run too
        rows, places = torch.broadcast_tensors(rows[:, None], torch.minimum(places, counts - 1))
        features = encode(windows.take(rows.flatten(), places.flatten()))
        return (features.view(*is_used.shape, -1) * is_used[..., None]).sum(1) / counts
    if not is_used[:, 1:].any():
        return encode(ids)
    if not (one_pass_a_row and torch.is_grad_enabled()):
        return _sum_windows(encode, windows, is_used) / counts
    drawn = (torch.rand(len(rows), device=ids.device) * windows.counts).long()
    tracked = encode(windows.take(rows, drawn))
    with torch.no_grad():
        others = _sum_windows(encode, windows, is_used & (places != drawn[:, None]))
    return tracked + ((others + tracked) / counts - tracked).detach()


class _Windows:
    def __init__(self, ids: Tensor, size: int, opening: int, closing: int) -> None:
        self._ids, self._size, self._opening, self._added = ids, size, opening, opening + closing
        room = size - self._added
        self._lengths = ((ids > NO_TOKEN).sum(1) - self._added).clamp(min=0)
        self.counts = ((self._lengths + room - 1) // room).clamp(min=1)
        self.most = torch.sym_max(1, (ids.shape[1] - self._added + room - 1) // room)

    def take(self, rows: Tensor, places: Tensor) -> Tensor:
        """The window at each place of each row, as a text of its own."""
        length, count, place = self._lengths[rows, None], self.counts[rows, None], places[:, None]
        start = place * length // count
        held = (place + 1) * length // count - start
        width = self._ids.shape[1]
        position = torch.arange(torch.sym_min(width, self._size), device=rows.device)
        shift = torch.where(position < self._opening + held, start, length - held)
        source = position + shift * (position >= self._opening)
        tokens = self._ids[rows[:, None], source.clamp(max=width - 1)]
        return torch.where(position < held + self._added, tokens, NO_TOKEN)


def _sum_windows(encode: Callable[[Tensor], Tensor], windows: _Windows, chosen: Tensor) -> Tensor:
    batches = chosen.nonzero().split(max(len(chosen), _WINDOWS_PER_BATCH))
    if len(batches) > 1 and torch.is_grad_enabled():
        # Each batch is run again in the backward pass, so memory does not grow with the texts.
        encode = partial(checkpoint, encode, use_reentrant=False)
    features = torch.cat([encode(windows.take(*batch.T)) for batch in batches])
    # Adding by index would give other last digits from run to run on a GPU.
    return torch.stack([own.sum(0) for own in features.split(chosen.sum(1).tolist())])


def pool(states: Tensor, present: Tensor, mode: str) -> Tensor:
    """One vector from the last layer's, as the pooling of sentence-transformers defines it."""
    if mode == "first":
        return states[:, 0]
    if mode == "max":
        highest = states.masked_fill(~present[..., None], -torch.inf).amax(1)
        return torch.where(present.any(1, keepdim=True), highest, 0)
    position = present.long().cumsum(1) * present
    by_mode = {"weightedmean": position, "last": position == present.sum(1, keepdim=True)}
    weights = (by_mode.get(mode, present) * present).unsqueeze(2).to(states.dtype)
    total = weights.sum(1).clamp(min=1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len" else total)

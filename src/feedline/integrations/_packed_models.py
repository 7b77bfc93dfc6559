"""What the Hugging Face `Trainer` must set and check, to train a model on packed rows."""

import inspect
from typing import Any

import numpy as np

from feedline.batch.causal_lm import ROW_FIELDS, CausalLM
from feedline.datasets.node import Node
from feedline.datasets.pack.node import Packed
from feedline.datasets.stored import Fields
from feedline.streams import joined
from feedline.streams import mixed as mixed_streams
from feedline.streams import packed as packed_streams
from feedline.streams.dataset_rows import DatasetRows
from feedline.streams.filter import Filter
from feedline.streams.node import Copied

_KEEP_FIELDS = mixed_streams.Mix, joined.Concat, joined.Head, DatasetRows, Copied
# Rounding alone moves a document's logits, as when experts get other numbers of tokens. These
# allow for it, as a share of how far the changed document's own logits move.
_ROUNDING, _ROUNDING_IN_HALF_PRECISION = 0.002, 0.05


def has_packed_rows(node: Node) -> bool:
    """As far as the tree shows: a map may have changed them into anything."""
    if isinstance(node, Packed | packed_streams.Packed):
        return True
    if isinstance(node, Fields):
        return set(ROW_FIELDS) <= set(node.layout.keys)
    is_filter = isinstance(node, Filter) and node.operation == "filter"
    keeps_fields = (
        is_filter or isinstance(node, _KEEP_FIELDS) or getattr(node, "keeps_samples", False)
    )
    return keeps_fields and all(map(has_packed_rows, node.inputs))


def collator_for(trainer: Any, data: Node) -> CausalLM | None:
    """The one that the user gave, or the one that packed rows need. Otherwise None."""
    import transformers

    given = trainer.data_collator
    if isinstance(given, CausalLM):
        return given
    # These are what the trainer chooses if none is given.
    is_default = given is transformers.default_data_collator
    is_default |= type(given) is transformers.DataCollatorWithPadding
    if not (is_default and has_packed_rows(data)):
        return None
    # A model or a loss of the user's own may read the rows as they are.
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    takes = inspect.signature(model.forward).parameters
    has_own_loss = type(trainer).compute_loss is not transformers.Trainer.compute_loss
    if (
        "input_ids" not in takes
        or "tokens" in takes
        or (has_own_loss and not trainer.args.remove_unused_columns)
    ):
        return None
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    return CausalLM(flatten="flash" in str(attention))


def turn_cache_off(model: Any) -> None:
    """With a key-value cache, transformers does not look for documents in `position_ids`."""
    for module in model.modules():
        if getattr(config := getattr(module, "config", None), "use_cache", None):
            config.use_cache = False  # type: ignore[union-attr]


def require_documents_apart(trainer: Any, model: Any, collator: CausalLM) -> None:
    """Changes the first document of a row, and looks whether the second one's logits move."""
    import torch

    def logits(first_token: int) -> Any:
        tokens = np.array([first_token] * 6 + [3, 4])
        segments, positions = np.array([1] * 6 + [2, 2]), np.array([*range(6), 0, 1])
        row = dict(zip(ROW_FIELDS, (tokens, segments, positions)))
        # Flash attention finds the documents by itself only in a batch of one row.
        batch = collator([row] * min(trainer.args.per_device_train_batch_size, 2))
        inputs = {
            k: torch.as_tensor(v) if isinstance(v, np.ndarray) else v for k, v in batch.items()
        }
        outputs = model(**trainer._prepare_inputs(inputs))
        return outputs.get("logits") if isinstance(outputs, dict) else outputs[1]

    if not hasattr(trainer.model, "config"):  # Its inputs and outputs could be anything.
        return
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), trainer.compute_loss_context_manager():
            one, other = logits(1), logits(2)
    finally:
        for module, mode in modes.items():
            module.training = mode
    if one is None:  # A fused loss never makes them.
        return
    moved = (one[0, :8].float() - other[0, :8].float()).abs()
    is_half = trainer.args.bf16 or trainer.args.fp16
    is_half = is_half or any(each.dtype.itemsize < 4 for each in model.parameters())
    if (
        moved[6:].mean()
        > (_ROUNDING_IN_HALF_PRECISION if is_half else _ROUNDING) * moved[:6].mean()
    ):
        raise ValueError(
            f"{type(trainer.model).__name__} lets the documents of a packed row see each other "
            f"under fl.{collator!r}, so its loss would be wrong. With flash attention, pass "
            "flatten=True. A model that ignores restarts in position_ids must be trained on "
            "documents that are not packed"
        )

"""A `transformers` model's loss, as a sum and its denominator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import samplewise as sw
from samplewise.integrations.huggingface.heads import wide
from samplewise.integrations.huggingface.token_scores import Batch, check_batch, kept_apart, log_probs
from samplewise.integrations.huggingface.trees import IGNORE, next_tokens
from samplewise.integrations.huggingface.ways import base_of, learns_prompt


def objective(model: Any, batch: Batch) -> dict[str, Any]:
    """The objective of a `transformers` model, on a batch with `labels`, as its data collators make them.

    The loss is the model's own, but averaged over the labels of the whole batch, however that is split.
    Language models also report `perplexity`, and classifiers with one right class `accuracy`.
    """
    check_batch(model, batch)
    base = base_of(model)
    generates = base.can_generate() or _is_a(base, "ForCausalLM")
    is_causal = generates and not (base.config.is_encoder_decoder or _is_a(base, "WithLMHeadModel", "XLNetLMHeadModel"))
    if is_causal and _has_plain_loss(base) and not learns_prompt(model):
        loss = sw.Mean(-log_probs(model, batch).sum(), (next_tokens(batch) != IGNORE).sum())
        return {"loss": loss, "perplexity": sw.perplexity(loss)}
    inputs = {**kept_apart(model, batch), **({"use_cache": False} if generates else {})}
    if not is_causal:
        return _aligned(model, base, inputs, predicts_tokens=generates or _is_a(base, "ForMaskedLM"))
    output = model(**{"labels": inputs.get("shift_labels")} | inputs)
    length = None if output.logits is None else output.logits.shape[1]  # fused kernels keep no logits
    return _with_own_loss(base, output, next_tokens(inputs, length), predicts_tokens=True)


def _for_model(model: Any) -> Callable[..., Any]:
    """The experts' balancing loss is a product of two means over the batch, so no micro-batch can compute its part."""
    return sw.whole_batch(_routing_sums, _with_balance) if _balance_weight(base_of(model)) else objective


objective.for_model = _for_model  # type: ignore[attr-defined]


def _routing_sums(model: Any, batch: Batch) -> tuple[Tensor, ...]:
    """Return one row of sums: the loss, the labels, and for each expert its tokens and their probabilities."""
    check_batch(model, batch)
    base, batch = base_of(model), kept_apart(model, batch)
    inputs = {name: value for name, value in batch.items() if name != "shift_labels"}
    output = model(**inputs | {"labels": torch.zeros_like(batch["input_ids"]), "use_cache": False})
    surprise = _cross_entropy(output.logits, next_tokens(batch, output.logits.shape[1])).terms[0]
    probabilities = torch.stack([wide(each).flatten(0, -2).softmax(-1) for each in output.router_logits])
    if (mask := batch.get("attention_mask")) is not None:
        probabilities = probabilities[:, mask.flatten().bool()]
    probabilities = probabilities.flatten(0, 1)
    chosen = probabilities.topk(getattr(base.config.get_text_config(), "num_experts_per_tok", 1)).indices
    sums = chosen.flatten().bincount(minlength=probabilities.shape[1]), probabilities.sum(0)
    if not torch.allclose(_balance(*sums).float(), output.aux_loss.float(), rtol=0.05, equal_nan=True):
        raise sw.UserError(
            f"{type(base).__name__} balances its experts in a way that cannot be summed over micro-batches; set "
            "output_router_logits=False in its config, or train on model(**batch).loss without splitting the batch"
        )
    return tuple(torch.as_tensor(each)[None] for each in (surprise.total, surprise.denominator, *sums))


def _with_balance(model: Any, totals: Tensor, counts: Tensor, tokens: Tensor, probabilities: Tensor) -> dict[str, Any]:
    surprise, balance = sw.Mean(totals.sum(), counts.sum()), _balance(tokens.sum(0), probabilities.sum(0))
    loss = sw.Mean(totals.sum() + _balance_weight(base_of(model)) * balance * counts.sum(), counts.sum())
    return {"loss": loss, "perplexity": sw.perplexity(surprise)}


def _balance(tokens: Tensor, probabilities: Tensor) -> Tensor:
    """The loss of Switch Transformers. The probabilities of each token add up to 1, so their sum counts the tokens."""
    return len(tokens) * (tokens * probabilities).sum() / probabilities.detach().sum().square()


def _aligned(model: Any, base: Any, inputs: dict[str, Any], *, predicts_tokens: bool) -> dict[str, Any]:
    """Each label stands beside its own logits: those of an example, or of a token."""
    labels = inputs["labels"]
    output = model(**inputs) if isinstance(labels, Tensor) else None
    logits = getattr(output, "logits", None)
    if output is not None and logits is not None and getattr(output, "loss", None) is not None:
        if labels.is_floating_point() and labels.numel() == logits.numel():  # regression, or several labels each
            return {"loss": sw.Mean(wide(output.loss) * labels.numel(), labels.numel(), samples=len(labels))}
        if learns_prompt(model) and logits.ndim == 3:
            labels = F.pad(labels, (logits.shape[1] - labels.shape[1], 0), value=IGNORE)
        if labels.numel() == logits.shape[:-1].numel():
            return _with_own_loss(base, output, labels.view(logits.shape[:-1]), predicts_tokens=predicts_tokens)
    raise sw.UserError(
        f"{type(base).__name__} gives no logits for each label, so the denominator of its loss is unknown; "
        "write an objective that returns sw.Mean(total, count)"
    )


def _with_own_loss(base: Any, output: Any, targets: Tensor, *, predicts_tokens: bool) -> dict[str, Any]:
    labelled = targets != IGNORE
    count = labelled.sum()
    # The mean over no labels is NaN, but its gradient is zero.
    loss = sw.Mean(torch.where(count > 0, wide(output.loss) * count, 0), count)
    if not predicts_tokens:
        if output.logits.shape[-1] == 1:
            return {"loss": loss}
        return {"loss": loss, "accuracy": sw.mean(output.logits.argmax(-1) == targets, mask=labelled)}
    is_cross_entropy = _has_plain_loss(base) or output.logits is None
    surprise = loss if is_cross_entropy else _cross_entropy(output.logits.detach(), targets)
    if _balance_weight(base):
        # Called from another objective, this cannot join micro-batches. As a scalar, a split batch refuses it.
        return {"loss": output.loss, "perplexity": sw.perplexity(surprise)}
    return {"loss": loss, "perplexity": sw.perplexity(surprise)}


def _cross_entropy(logits: Tensor, targets: Tensor) -> sw.Mean:
    total = F.cross_entropy(wide(logits).flatten(0, -2), targets.flatten(), ignore_index=IGNORE, reduction="sum")
    return sw.Mean(total, (targets != IGNORE).sum())


def _is_a(base: Any, *endings: str) -> bool:
    return any(kind.__name__.endswith(endings) for kind in type(base).__mro__)


def _has_plain_loss(base: Any) -> bool:
    """Whether the loss is the cross-entropy of the logits, and neither the user's own nor one with further terms."""
    own = base.forward.__module__, getattr(base, "_loss_function", base.forward).__module__
    adds_terms = _balance_weight(base) or getattr(base.config, "z_loss_coefficient", 0)
    return all(module.startswith("transformers.") for module in own) and not adds_terms


def _balance_weight(base: Any) -> float:
    whole = getattr(base, "config", None)
    for config in (whole, getattr(whole, "text_config", None)):
        if getattr(config, "output_router_logits", False):
            return float(getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0)))
    return 0.0

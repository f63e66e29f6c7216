"""A pretrained part arrives in eval mode, in which its dropout, BatchNorm and activation checkpointing are off."""

from torch import nn

from samplewise.errors import UserError


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(
            f"the model is a {type(model).__name__}; pass an nn.Module, such as an nn.ModuleDict of several"
        )
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise UserError(f"the trainer distributes the work itself; pass the model without {type(model).__name__}")
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise UserError(f"{name} has no shape yet; call the lazy model once before building its optimizer")


def wake_trainable_parts(module: nn.Module) -> None:
    """Put each part that is in eval mode and has something to train into training mode.

    A single layer in eval mode was put there on purpose, and so was a part with nothing to train, such as a teacher.
    Inside a part that wakes, a layer whose own parameters are frozen keeps its running statistics frozen too.
    """
    if module.training:
        for child in module.children():
            wake_trainable_parts(child)
    elif next(module.children(), None) is not None and any(each.requires_grad for each in module.parameters()):
        frozen = [each for each in module.modules() if not each.training and _has_frozen_statistics(each)]
        module.train()
        for layer in frozen:
            layer.eval()


def _has_frozen_statistics(layer: nn.Module) -> bool:
    own = [*layer.parameters(recurse=False)]
    return bool(getattr(layer, "track_running_stats", False) and own) and not any(each.requires_grad for each in own)

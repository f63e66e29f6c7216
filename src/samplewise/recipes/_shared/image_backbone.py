"""A pretrained vision model, as a source of features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

import samplewise as sw
from samplewise.errors import require
from samplewise.recipes._shared.hub import architecture, check_complete, loading, resolved
from samplewise.recipes._shared.learners import LearnerSettings, build_learner

_CONVOLUTIONAL, _TRANSFORMERS = ("resnet", "regnet", "convnext", "convnextv2"), ("vit", "dinov2")
_WANTED = "a vision model and its preprocessor_config.json"


@dataclass(frozen=True)
class BackboneSettings(LearnerSettings):
    backbone: str | None = None
    """Use this pretrained vision model: a name on the Hugging Face Hub, such as facebook/dinov2-small, or a folder."""
    backbone_lr: float = 0.0
    """The backbone's peak learning rate, such as 1e-5. With 0, it is frozen."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "backbone", resolved(self.backbone))
        super().__post_init__()
        self.check_range("backbone_lr", 0)
        if self.backbone_lr and not self.backbone:
            raise sw.UserError("--backbone-lr needs a backbone; name one with --backbone")


class ImageBackbone(nn.Module):
    """Takes grey or RGB pixels from 0 to 1, [batch, channels, height, width], and returns [batch, features].

    It stays in eval mode even while it is fine-tuned, so no image's features depend on the rest of its micro-batch.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, description: Mapping[str, Any], *, frozen: bool) -> None:
        super().__init__()
        transformers, self.kind = require("transformers", extra="huggingface"), description["model_type"]
        _check_kind(self.kind, "the run's backbone")
        config = transformers.AutoConfig.for_model(self.kind, **architecture(description["config"], self.kind))
        self.model = transformers.AutoModel.from_config(config, **_options(self.kind)).requires_grad_(not frozen)
        self.features: int = config.hidden_sizes[-1] if self.kind in _CONVOLUTIONAL else 2 * config.hidden_size
        self.smallest_side: int = getattr(config, "patch_size", 1) * (8 if self.kind.startswith("convnext") else 1)
        for name in ("mean", "deviation"):
            self.register_buffer(name, torch.tensor(description[name]).reshape(-1, 1, 1), persistent=False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def check_size(self, size: tuple[int, int], flag: str) -> None:
        if min(size) < self.smallest_side:
            raise sw.UserError(f"the backbone needs {self.smallest_side} pixels a side or more; raise {flag}")

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = (pixels.expand(-1, 3, -1, -1) - self.mean) / self.deviation
        if self.kind in _CONVOLUTIONAL:
            pooled: Tensor = self.model(pixels).pooler_output
            return pooled.flatten(1)
        tokens = self.model(pixels, **{"interpolate_pos_encoding": True} if self.kind == "vit" else {})[0]
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)  # as in DINOv2's linear evaluation


class Pretrained(NamedTuple):
    description: dict[str, Any]
    """All that is needed to build the model again, as JSON data."""
    weights: dict[str, Tensor]


def load_pretrained(name: str) -> Pretrained:
    transformers = require("transformers", extra="huggingface")
    with loading(name, _WANTED):
        values = transformers.PreTrainedConfig.get_config_dict(name)[0]
    _check_kind(kind := values.get("model_type"), name)
    if values.get("num_channels", 3) != 3 or values.get("quantization_config"):
        raise sw.UserError(f"{name} does not take RGB, or has quantized weights; give --backbone another")
    with loading(name, _WANTED):
        # The processor's classes need torchvision. Its settings do not.
        processor = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
        size = processor.get("crop_size") or processor.get("size") or 224
        is_normalised = processor.get("do_normalize", True)
        description = {
            "model_type": kind,
            "config": architecture(values, kind),
            "side": int(min(filter(None, size.values())) if isinstance(size, dict) else size),
            "mean": processor["image_mean"] if is_normalised else 0.0,
            "deviation": processor["image_std"] if is_normalised else 1.0,
        }
        config = transformers.AutoConfig.for_model(kind, **description["config"])
        model, report = transformers.AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, **_options(kind)
        )
    check_complete(name, (key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")))
    return Pretrained(description, model.state_dict())


def build_learners(model: nn.Module, settings: Any, schedule: str, **options: Any) -> list[sw.Learner]:
    """Return a learner with a cosine decay for the new weights, and one for a backbone that is fine-tuned."""
    pretrained = [each for part in model.modules() if isinstance(part, ImageBackbone) for each in part.parameters()]
    known = set(pretrained)
    parts = [(settings.lr, [each for each in model.parameters() if each not in known])]
    parts += [(settings.backbone_lr, pretrained)] if settings.backbone_lr else []
    return [
        build_learner(settings.optimizer, own, peak=peak, lr=sw.cosine(peak, over=schedule, warmup="5%"), **options)
        for peak, own in parts
    ]


def _check_kind(kind: object, name: str) -> None:
    if kind not in (*_CONVOLUTIONAL, *_TRANSFORMERS):
        raise sw.UserError(
            f"{name} has the model_type {kind!r}, which is none of {', '.join(_CONVOLUTIONAL + _TRANSFORMERS)}; "
            "give --backbone one such as facebook/dinov2-small or microsoft/resnet-50"
        )


def _options(kind: str) -> dict[str, Any]:
    # Naming the kernel keeps a config from naming one on the Hub. A classifier's checkpoint lacks ViT's pooler.
    attention = {"attn_implementation": "eager" if kind in _CONVOLUTIONAL else "sdpa"}
    return attention | {"trust_remote_code": False} | ({"add_pooling_layer": False} if kind == "vit" else {})

"""Mixed precision, and the loss scale that fp16 needs."""

from collections.abc import Callable
from typing import Any

import torch

from samplewise import torch_private
from samplewise.errors import UserError, suggest

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE = 2.0**16
_LARGEST_SCALE = 2.0**24
_GROWTH_UPDATES = 2000


def chosen_precision(name: str, device: torch.device) -> str:
    """A processor that only emulates bfloat16 is many times slower in it than in float32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    abilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return "bf16" if abilities.get("avx512_bf16") or abilities.get("amx_bf16") else "fp32"


def autocast_type(name: str, device: torch.device) -> torch.dtype | None:
    if (name := chosen_precision(name, device)) not in _DTYPES:
        raise UserError(f"precision={name!r} is unknown; {suggest(str(name), _DTYPES)}")
    return _DTYPES[name]


class Precision:
    def __init__(self, name: str, device: torch.device, *, caches_casts: bool) -> None:
        name = chosen_precision(name, device)
        self.name = name
        self.loss_scale = LossScale(is_used=name == "fp16")
        self._device = device
        self._cache = None if caches_casts else False

    def context(self) -> torch.autocast:
        dtype = _DTYPES[self.name]
        return torch.autocast(self._device.type, dtype, enabled=dtype is not None, cache_enabled=self._cache)

    def autocast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if (dtype := _DTYPES[self.name]) is None:
            return function

        def in_autocast(*arguments: Any, **keywords: Any) -> Any:
            try:
                with self.context():
                    return function(*arguments, **keywords)
            except RuntimeError as error:
                if not torch_private.is_about_missing_kernel(error):
                    raise
                reason = str(error).partition(". ")[0]
                raise UserError(f"this CPU cannot run the model in {dtype} ({reason}); use fp32") from error

        return in_autocast


class LossScale:
    """With fp16, an update that overflows is computed again at half the scale, so no batch is lost to it."""

    def __init__(self, *, is_used: bool) -> None:
        self.is_used = is_used
        self.scale = _FIRST_SCALE if is_used else 1.0
        self._good_updates = 0
        self._first_try: float | None = None

    def back_off(self) -> bool:
        """Halve the scale after an overflow. Return False if that cannot be the cure."""
        if self.scale <= 1:
            return False
        self._first_try = self._first_try or self.scale
        self.scale, self._good_updates = self.scale / 2, 0
        return True

    def end_update(self, is_finite: bool) -> None:
        if not is_finite:
            self.scale = self._first_try or self.scale  # the scale was not to blame
        self._first_try, self._good_updates = None, self._good_updates + is_finite
        if self._good_updates >= _GROWTH_UPDATES:
            self.scale, self._good_updates = min(2 * self.scale, _LARGEST_SCALE), 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_updates": self._good_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._good_updates = state["scale"], state["good_updates"]

"""A speech model for ONNX: it takes features as they lie in the files, and splices their context itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import samplewise as sw
from samplewise.formats.speech.audio_features import Extractor
from samplewise.recipes._shared.speech.layers import Normalise

EXAMPLE_LENGTHS = (12, 7, 1)


class Spliced(nn.Module):
    """Takes padded features [batch, time, columns] and lengths, and returns `function(windows, lengths)`."""

    def __init__(self, model: nn.Module, function: Callable[[Tensor, Tensor], Any], context: int) -> None:
        super().__init__()
        self.model, self.function, self.context = model, function, context

    def forward(self, features: Tensor, lengths: Tensor) -> Any:
        rows = torch.arange(features.shape[1])[:, None] + torch.arange(-self.context, self.context + 1)
        rows = rows.clamp(min=0).minimum(lengths[:, None, None] - 1)
        return self.function(features[torch.arange(features.shape[0])[:, None, None], rows], lengths)


def export_speech(
    run: sw.Run[Any],
    model: nn.Module,
    function: Callable[[Tensor, Tensor], Any],
    outputs: Sequence[str],
    **lists: Sequence[str],
) -> sw.Export:
    """`function` applies `model`. Each of the `lists` becomes a text file, as do the states if they have names."""
    normalise = model.normalise
    assert isinstance(normalise, Normalise)
    noise = torch.randn(len(EXAMPLE_LENGTHS), max(EXAMPLE_LENGTHS), run.facts["columns"])
    named: Mapping[str, Sequence[str] | None] = {"states": run.facts["states"], **lists}
    documents = {f"{name}.txt": "".join(f"{line}\n" for line in lines) for name, lines in named.items() if lines}
    source, by_speaker = "as in the training files", getattr(run.settings, "normalize", None) == "speaker"
    if stored := run.facts.get("extractor"):
        documents[f"{stored['kind']}.conf"] = Extractor(**stored).as_config()
        source = f"as Kaldi computes them under `{stored['kind']}.conf` from audio with a full scale of 32768"
    order = "in the order of `states.txt`" if run.facts["states"] else "by its id, from 0"
    meanings = {
        "log_posteriors": f"- `log_posteriors` has a column for each state, {order}. `log_likelihoods` is that less "
        "the log priors, for a decoder. Rows beyond `lengths` mean nothing.",
        "bottleneck": "- `bottleneck` has each frame's bottleneck features.",
        "speaker_logits": "- `speaker_logits` has a column for each line of `speakers.txt`, and their softmax gives "
        "the probabilities. Compare `embeddings` by their cosine.",
    }
    return sw.Export(
        Spliced(model, function, run.settings.context),
        inputs={"features": normalise.mean + normalise.deviation * noise, "lengths": torch.tensor(EXAMPLE_LENGTHS)},
        outputs=outputs,
        dynamic={"features": {0: "batch", 1: "time"}, "lengths": {0: "batch"}},
        documents=documents,
        instructions=(
            f"- `features` has a row a frame, {source}, padded with 0. `lengths` counts the frames.\n"
            + "- First give each speaker's features a mean of 0 and a variance of 1.\n" * by_speaker
            + "- The model standardises the columns and splices their context itself.\n"
            + "\n".join(meanings[name] for name in outputs if name in meanings)
        ),
    )

"""A fine-tuned Whisper as a folder for transformers, with the code that gets the words of `predict` from it."""

from pathlib import Path
from typing import Any

from samplewise.errors import require
from samplewise.recipes.transcribe.whisper.features import HOP, RATE, LogMel
from samplewise.recipes.transcribe.whisper.model import MARGIN, Whisper
from samplewise.recipes.transcribe.whisper.pretrained import NO_TIMES, TRANSCRIBE, languages_of

_PADS = "The model was fine-tuned on whole windows, so a `pipeline` for `automatic-speech-recognition` also suits it."
_CROPS = """\
The model was fine-tuned on each clip's own frames, and transformers pads every clip to a whole window.
A `pipeline` therefore runs, but slowly, and it may hear other words. This code shortens the encoder to the clip."""
_CROPPING = """
    features = features[..., : 2 * frames]
    model.config.max_source_positions = frames
    model.model.encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions[:frames])"""
_USAGE = """\
# Using this model

{advice}

```python
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

model = WhisperForConditionalGeneration.from_pretrained(folder)
processor = WhisperProcessor.from_pretrained(folder)
positions = model.model.encoder.embed_positions.weight


def transcribe(samples):
    features = processor(samples, sampling_rate={rate}, return_tensors="pt").input_features
    frames = min(len(samples) // {stride} + {margin}, len(positions)){cropping}
    tokens = model.generate(features, max_new_tokens=min(frames, {most}))
    return processor.decode(tokens[0], skip_special_tokens=True).strip()
```

`folder` is this folder. `samples` is one channel at {rate} Hz, with a full scale of 1, of at most {seconds} s.
Unless the run was `--verbatim`, `samplewise predict` also drops any capitals and punctuation from the result.
"""


def save(folder: Path, model: Whisper, tokenizer: Any, front_end: LogMel, language: str | None) -> None:
    transformers = require("transformers", extra="huggingface")
    network, config, end = model.network, model.network.config, model.end
    multilingual = {
        "language": language,
        "task": "transcribe",
        "lang_to_id": {f"<|{code}|>": token for code, token in languages_of(tokenizer).items()},
        "task_to_id": {"transcribe": tokenizer.token_to_id(TRANSCRIBE)},
    }
    network.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=model.prompt[0],
        eos_token_id=end,
        pad_token_id=end,
        max_length=config.max_target_positions,
        suppress_tokens=list(range(end + 1, config.vocab_size)),
        no_timestamps_token_id=tokenizer.token_to_id(NO_TIMES),
        is_multilingual=language is not None,
        **(multilingual if language else {}),
    )
    network.save_pretrained(folder)

    tokenizer.save(str(folder / "tokenizer.json"))
    special = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items()) if token.special]
    wrapped = transformers.WhisperTokenizer.from_pretrained(folder, extra_special_tokens=special)
    transformers.WhisperProcessor(front_end.extractor, wrapped).save_pretrained(folder)

    usage = _USAGE.format(
        advice=_PADS if model.pads else _CROPS,
        cropping="" if model.pads else _CROPPING,
        rate=RATE,
        stride=2 * HOP,
        margin=MARGIN + 2,  # `LogMel` adds 3 frames of 10 ms, and `Whisper.frames` rounds up
        most=config.max_target_positions - len(model.prompt),
        seconds=front_end.extractor.chunk_length,
    )
    (folder / "README.md").write_text(usage)

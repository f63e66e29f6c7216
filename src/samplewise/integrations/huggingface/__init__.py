"""Models of `transformers`, with or without a `peft` adapter."""

from samplewise.integrations.huggingface.encoding import Document, Encoded, Encoder
from samplewise.integrations.huggingface.exporting import StartingPoint, export
from samplewise.integrations.huggingface.losses import objective
from samplewise.integrations.huggingface.messages import Chat
from samplewise.integrations.huggingface.sampling import sample
from samplewise.integrations.huggingface.saving import save_pretrained
from samplewise.integrations.huggingface.token_scores import distillation, log_probs
from samplewise.integrations.huggingface.ways import keeps_documents_apart

__all__ = [
    "Chat",
    "Document",
    "Encoded",
    "Encoder",
    "StartingPoint",
    "distillation",
    "export",
    "keeps_documents_apart",
    "log_probs",
    "objective",
    "sample",
    "save_pretrained",
]

"""The network."""

from torch import Tensor, nn

from samplewise.recipes._shared.speech.layers import Dense, Normalise, Recurrent, pool_statistics
from samplewise.recipes.speech_speaker.settings import Settings


class JointModel(nn.Module):
    """Returns state logits [batch, time, states], speaker logits [batch, speakers] and embeddings."""

    def __init__(self, settings: Settings, columns: int, states: int, speakers: int) -> None:
        super().__init__()
        self.normalise = Normalise(columns)
        sizes = ((2 * settings.context + 1) * columns, settings.width, settings.layers, settings.dropout)
        is_dense = settings.model == "dnn"
        self.trunk = Dense(*sizes) if is_dense else Recurrent(*sizes, bidirectional=settings.model == "blstm")
        self.state_head = nn.Linear(self.trunk.outputs, states)
        self.speaker_frames = nn.Sequential(nn.Linear(self.trunk.outputs, settings.width), nn.ReLU())
        self.embed = nn.Linear(2 * settings.width, settings.embedding)
        self.speaker_head = nn.Sequential(nn.ReLU(), nn.Linear(settings.embedding, speakers))

    def forward(self, windows: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.trunk(self.normalise(windows), lengths)
        embeddings = self.embed(pool_statistics(self.speaker_frames(hidden), lengths))
        return self.state_head(hidden), self.speaker_head(embeddings), embeddings

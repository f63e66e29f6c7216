"""Ready systems, each written on the public API alone.

A recipe is a module with `Settings`, `train(run)`, `evaluate(run)` and `predict(run, options)`.
"""

CATALOG = {
    "image": "Convolutional image classifier, on IDX files, .npz or folders of images",
    "gan": "Generative adversarial network, on the same images",
    "flow": "Normalizing flow, on the rows of a numeric CSV file",
    "ppo": "Proximal policy optimization, on a Gymnasium environment",
    "acoustic": "DNN or LSTM acoustic model, on Kaldi or HTK data",
    "speech-speaker": "Joint model of speech states and speakers, on Kaldi or HTK data",
    "transcribe": "Speech to text with CTC, from scratch or from wav2vec2, on audio with transcripts",
    "basecaller": "Nanopore basecaller, from raw signal to FASTQ",
    "word-lm": "LSTM language model of words, with a full or sampled softmax",
    "char-lm": "LSTM or GRU language model of characters",
    "autoencoder": "Denoising sentence autoencoder, for sentence embeddings",
    "transformer": "Encoder-decoder Transformer, on pairs of lines",
    "lyrics": "Stanza breaks in lyrics, from the likeness of their lines",
    "llm": "Pretraining or fine-tuning of a causal language model of transformers, on text or chats",
    "dpo": "Preference tuning of such a model, on pairs of a chosen and a rejected answer",
    "grpo": "Reinforcement learning of such a model, on prompts and reward functions",
    "forecast": "ConvLSTM forecaster of a satellite series, on array stacks or dated GeoTIFFs",
    "video": "3-D convolutional action classifier, on video files",
    "group-activity": "What each person and their group do, on Volleyball or Collective Activity data",
}
"""Each recipe's name and purpose. Its module has the same name, with underscores for hyphens."""

"""Five jobs of real size, on random data. `toy` shrinks them, to try the benchmark on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass

import peft
import torch
import transformers
from torch.nn import functional as F


@dataclass
class Job:
    build: Callable
    losses: Callable
    """Of a model and a micro-batch: one for each sample."""
    data: tuple
    batch: int
    micro_batch: int
    steps: int
    """In each timed round."""
    has_pictures: bool = False
    is_padded: bool = False

    @property
    def warm_rounds(self):
        """Each shape is met a few times before it is captured."""
        return 8 if self.is_padded else 2

    def optimizer(self, model, **options):
        trained = [each for each in model.parameters() if each.requires_grad]
        if self.has_pictures:
            return torch.optim.SGD(trained, lr=0.01, momentum=0.9, fused=options.get("fused"))
        return torch.optim.AdamW(trained, lr=1e-4, **options)

    def examples(self):
        inputs, targets = self.data
        return [(row[row != 0] if self.is_padded else row, target) for row, target in zip(inputs, targets, strict=True)]


def next_token(model, batch):
    return F.cross_entropy(
        model(input_ids=batch[0], use_cache=False).logits.flatten(0, 1), batch[1].flatten(), reduction="none"
    )


def sentence_class(model, batch):
    tokens, labels = batch
    # Given a flat mask, transformers would read it on the host.
    mask = (tokens != 0)[:, None, None].expand(-1, -1, tokens.shape[1], -1)
    return F.cross_entropy(model(input_ids=tokens, attention_mask=mask).logits, labels, reduction="none")


def picture_class(model, batch):
    return F.cross_entropy(model(batch[0] / 255).logits, batch[1], reduction="none")


def text(length, words):
    tokens = torch.randint(words, (1024, length + 1))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def gpt2(toy):
    sizes = {"vocab_size": 99, "n_layer": 1, "n_embd": 12} if toy else {"vocab_size": 50304}
    config = transformers.GPT2Config(embd_pdrop=0.0, attn_pdrop=0.0, resid_pdrop=0.0, **sizes)
    return Job(
        lambda: transformers.GPT2LMHeadModel(config), next_token, text(4 if toy else 1024, config.vocab_size), 32, 8, 4
    )


def lora(toy):
    words, width, layers = (99, 18, 1) if toy else (49152, 576, 30)
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=layers,
        tie_word_embeddings=True,
        **heads,
    )

    def build():
        adapters = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)

    return Job(build, next_token, text(4 if toy else 256, words), 16, 8, 4)


def bert(toy):
    config = transformers.BertConfig(
        **{"num_hidden_layers": 1, "hidden_size": 12, "intermediate_size": 12} if toy else {}
    )
    # With evenly spread lengths, the longest of 32 would nearly always be the longest of all.
    lengths = torch.empty(4096, 1).log_normal_(3.2, 0.6).clamp(4, 256)
    is_token = torch.arange(256) < lengths
    data = torch.randint(1, config.vocab_size, is_token.shape) * is_token, torch.randint(2, (4096,))
    return Job(
        lambda: transformers.BertForSequenceClassification(config), sentence_class, data, 32, 32, 24, is_padded=True
    )


def resnet(toy, side, batch, steps, **layers):
    small = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]} if toy else {}
    config, side = transformers.ResNetConfig(num_labels=10, **layers | small), 8 if toy else side
    count = batch if toy else batch * steps * 3
    data = torch.randint(256, (count, 3, side, side), dtype=torch.uint8), torch.randint(10, (count,))
    return Job(
        lambda: transformers.ResNetForImageClassification(config), picture_class, data, batch, batch, steps, True
    )


JOBS = {
    "gpt2": gpt2,
    "lora": lora,
    "bert": bert,
    "resnet50": lambda toy: resnet(toy, 224, 256, 6),
    "resnet18": lambda toy: resnet(
        toy, 32, 128, 100, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
}

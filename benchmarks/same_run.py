"""How far a run's weights end from where they should, after gradient accumulation and after a resume.

python -m benchmarks.same_run
"""

import contextlib
import io
import logging
import tempfile
import warnings
from pathlib import Path

import datasets
import lightning as L
import tokenizers
import torch
import transformers
import trl
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

import samplewise as sw
from benchmarks.timing import table
from samplewise.integrations.huggingface import objective

BATCH, STEPS, STOP = 16, 24, 10
_chance = torch.Generator().manual_seed(0)
_LENGTHS = torch.randint(3, 60, (256,), generator=_chance)
_TEXTS = [torch.randint(1, 4, (length,), generator=_chance).cumsum(0) % 49 + 1 for length in _LENGTHS]
ROWS = [{"input_ids": tokens, "labels": tokens} for tokens in _TEXTS]
collate = sw.pad(0, -100)


def fresh_model():
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.003)


def own_loss(model, batch):
    logits = model(batch["input_ids"]).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), label_smoothing=0.1)


def samplewise(folder, micro_batch, steps, loss):
    trainer = sw.Trainer(model := fresh_model(), loss or objective, adam(model), run_dir=folder)
    trainer.fit(sw.Batches(ROWS, BATCH, micro_batch, collate=collate), until=f"{steps} steps")
    return model


def lightning(folder, micro_batch, steps, loss):
    class Module(L.LightningModule):
        def training_step(self, batch):
            return loss(self.model, batch) if loss else self.model(**batch).loss

        def configure_optimizers(self):
            return adam(self)

    module, saved = Module(), Path(folder, "last.ckpt")
    module.model = fresh_model()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = L.Trainer(accelerator="cpu", max_steps=steps, accumulate_grad_batches=BATCH // micro_batch, **quiet)
    loader = DataLoader(ROWS, micro_batch, shuffle=True, collate_fn=collate)
    trainer.fit(module, loader, ckpt_path=saved if saved.exists() else None)
    trainer.save_checkpoint(saved)
    return module.model


def hugging_face(folder, micro_batch, steps, loss):
    arguments = transformers.TrainingArguments(folder, **settings(micro_batch, steps))
    return trained(transformers.Trainer, arguments, loss, train_dataset=ROWS, data_collator=collate)


def with_trl(folder, micro_batch, steps, loss):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(50)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")
    rows = datasets.Dataset.from_dict({"input_ids": [tokens.tolist() for tokens in _TEXTS]})
    arguments = trl.SFTConfig(folder, bf16=False, **settings(micro_batch, steps))
    return trained(trl.SFTTrainer, arguments, loss, train_dataset=rows, processing_class=tokenizer)


def settings(micro_batch, steps):
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": BATCH // micro_batch}
    plain = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "use_cpu": True, "report_to": "none"}
    return sizes | plain | {"max_steps": steps, "save_steps": STOP}


def trained(kind, arguments, loss, **data):
    class WithOwnLoss(kind):
        def compute_loss(self, model, inputs, **_):
            return loss(model, inputs)

    model, resumes = fresh_model(), any(Path(arguments.output_dir).iterdir())
    trainer = (WithOwnLoss if loss else kind)(model, arguments, optimizers=(adam(model), None), **data)
    if loss:
        trainer.model_accepts_loss_kwargs = False  # as its manual asks of a loss that counts no tokens
    trainer.train(resume_from_checkpoint=resumes)
    return model


def weights(train, micro_batch, *stages, loss=None):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        with contextlib.redirect_stdout(io.StringIO()):
            *_, model = [train(folder, micro_batch, steps, loss) for steps in stages]
        return parameters_to_vector(model.parameters()).detach()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    sw.setup(device="cpu")
    first, rows = parameters_to_vector(fresh_model().parameters()).detach(), []
    peers = {"Lightning": lightning, "Hugging Face Trainer": hugging_face, "TRL": with_trl}
    for name, train in (peers | {"samplewise": samplewise}).items():
        whole = weights(train, BATCH, STEPS)
        pairs = [
            (whole, weights(train, 2, STEPS)),
            (weights(train, BATCH, STEPS, loss=own_loss), weights(train, 2, STEPS, loss=own_loss)),
            (whole, weights(train, BATCH, STOP, STEPS)),
        ]
        rows.append([name, *(f"{(other - plain).norm() / (plain - first).norm():.2g}" for plain, other in pairs)])
    columns = ["", "8 micro-batches", "the same, with a loss of one's own", "resumed"]
    table("Distance from the plain run, over the way that it went", columns, rows)

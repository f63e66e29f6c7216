"""`--backbone` in `image` and `group-activity`."""

import json
import shutil

import numpy as np
import pytest
import torch

import samplewise as sw
from samplewise.recipes._shared.image_backbone import ImageBackbone, load_pretrained
from tests.recipes.tiny import group_activity, image
from tests.support import assert_same_bits, cli, weights_of

_TRANSFORMER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_CONVNEXT = {"hidden_sizes": [4, 4, 4, 8], "depths": [1] * 4}
TINY = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"},
    "regnet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "groups_width": 4},
    "convnext": _CONVNEXT,
    "convnextv2": _CONVNEXT,
    "vit": _TRANSFORMER | {"intermediate_size": 8},
    "dinov2": _TRANSFORMER,
}


def saved(folder, kind):
    """Write a classifier as the Hub has them, and return it."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY[kind])
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained(folder)
    processor = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "size": {"shortest_edge": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


def backbone_weights(run):
    weights = weights_of(run).items()
    return {name.partition("backbone.model.")[2]: each for name, each in weights if "backbone.model." in name}


@pytest.mark.parametrize("kind", TINY)
def test_features_are_those_that_the_models_own_classifier_reads(kind, tmp_path):
    model, pretrained, pixels = saved(tmp_path, kind), load_pretrained(str(tmp_path)), torch.rand(2, 1, 48, 32)
    backbone = ImageBackbone(json.loads(json.dumps(pretrained.description)), frozen=False).train()
    backbone.model.load_state_dict(pretrained.weights)
    mean, deviation = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.4]])[..., None, None]
    logits = model((pixels - mean) / deviation, **{"interpolate_pos_encoding": True} if kind == "vit" else {}).logits
    features = backbone(pixels)
    assert features.shape == (2, backbone.features) and backbone(torch.rand(1, 3, *[backbone.smallest_side] * 2)).any()
    torch.testing.assert_close(model.classifier(features[:, :8] if kind == "vit" else features), logits)


def test_a_config_can_name_no_code_and_other_models_are_refused(tmp_path):
    saved(tmp_path, "vit")
    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    (tmp_path / "own.py").write_text("raise SystemExit")
    path.write_text(json.dumps(config | {"auto_map": {"AutoModel": "own.Model", "AutoConfig": "own.Config"}}))
    assert "auto_map" not in load_pretrained(str(tmp_path)).description["config"]
    for change, message in [({"model_type": "gpt2"}, "model_type 'gpt2'"), ({"num_hidden_layers": 2}, "no weights")]:
        path.write_text(json.dumps(config | change))
        with pytest.raises(sw.UserError, match=message):
            load_pretrained(str(tmp_path))


def test_an_image_run_freezes_or_tunes_its_backbone_and_then_needs_it_no_more(tmp_path):
    saved(folder := tmp_path / "backbone", "resnet")
    flags, inputs = image.make(tmp_path)
    train, start = ["train", "image", *flags, "--backbone", folder, "--run"], load_pretrained(str(folder)).weights
    cli(*train, tmp_path / "frozen")
    for until in ("20 steps", "40 steps"):
        cli(*train, tmp_path / "halves", "--until", until)
    assert_same_bits(weights_of(tmp_path / "halves"), weights_of(tmp_path / "frozen"))
    assert_same_bits(backbone_weights(tmp_path / "frozen"), dict(start))
    cli(*train, tmp_path / "tuned", "--backbone-lr", 0.01)
    changed = {name for name, each in backbone_weights(tmp_path / "tuned").items() if not each.equal(start[name])}
    assert changed == {name for name in start if name.endswith(("weight", "bias"))}

    np.savez(
        tmp_path / "bands.npz",
        images=np.random.randint(9, size=(40, 2, 8, 8), dtype=np.uint8),
        labels=np.arange(40) % 2,
    )
    assert "grey or RGB" in cli(*train, tmp_path / "bands", "--data", tmp_path / "bands.npz", status=2).err
    shutil.rmtree(folder)
    for run in ("frozen", "tuned"):
        assert json.loads(cli("eval", tmp_path / run, "--json").out)["accuracy"] > 0.9
    assert len(cli("predict", tmp_path / "frozen", *inputs).out.splitlines()) == 40


def test_a_backbone_reads_the_crops_of_a_group(tmp_path):
    saved(folder := tmp_path / "backbone", "dinov2")
    train = ["train", "group-activity", *group_activity.SMALL, "--backbone", folder, "--run", tmp_path / "run"]
    assert "no picture" in cli(*train, "--data", group_activity.write_streets(tmp_path / "streets"), status=2).err
    train += ["--data", group_activity.write_matches(tmp_path / "matches", clips=4)]
    assert "raise --crop-size" in cli(*train, "--crop-size", 8, 3, status=2).err
    cli(*train)
    assert_same_bits(backbone_weights(tmp_path / "run"), dict(load_pretrained(str(folder)).weights))
    metrics = json.loads(cli("eval", tmp_path / "run", "--json").out)
    assert metrics["group_accuracy"] == 1 > metrics["baseline_group_accuracy"]

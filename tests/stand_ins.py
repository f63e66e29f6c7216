"""Tiny files for the manual's commands: each example set, hub model and input, under the page's name for it."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from tests.formats import audio_files, nanopore_files, speech_files
from tests.formats.raster_files import save_geotiff
from tests.formats.speech_files import saved
from tests.formats.test_rasters import save_folder
from tests.recipes.test_image_backbone import saved as save_classifier
from tests.recipes.test_speech_from_audio import CONFIG, aligned, store_features
from tests.recipes.test_transformer_backbone import SOUNDS, save_t5
from tests.recipes.tiny import flow, forecast, group_activity, image, llm, lyrics, transformer, video, word_lm
from tests.support import ROOT, cli


def fsdd(folder):
    store_features(aligned(folder / "kaldi"), saved(folder / "kaldi/conf/mfcc.conf", CONFIG))
    saved(folder / "recordings/7_theo_0.wav", audio_files.wav_bytes(audio_files.sound("ab")))


def nanopore(folder):
    nanopore_files.write_data_set(folder)
    signal = nanopore_files.squiggle(nanopore_files.random_letters(50, seed=0)).signal
    (folder / "test_reads/reads.fast5").unlink()
    nanopore_files.write_pod5(folder / "test_reads/reads.pod5", {nanopore_files.read_id(n): signal for n in range(3)})


def htk(_):
    speech_files.htk_part(Path(), "glob_0000", speech_files.speech(42))


def multi30k(folder):
    for part in ("train", "val", "test2016"):
        for language, lines in zip(("en", "de"), zip(*SOUNDS, strict=True), strict=True):
            saved(folder / f"{part}.{language}", "\n".join(lines) + "\n")


def ptb(folder):
    for seed, part in enumerate(("train", "valid", "test")):
        saved(folder / f"ptb.{part}.txt", word_lm.sentences(40, seed))


def in_folder(write):
    def written(folder):
        folder.mkdir(parents=True)
        write(folder)

    return written


def trained_run(folder):
    cli("train", "image", "--run", folder, *image.SMALL, "--until", "1 step")


def text(content):
    return lambda path: saved(path, content)


def scene(folder):
    save_folder(folder, *forecast.scene(), forecast.DATES)


def radar(folder):
    for number, frame in enumerate(np.random.default_rng(0).random((24, 6, 7), np.float32), 32):
        save_geotiff(folder / f"66_20201031_{number // 6:02}{number % 6}000.tif", frame)


def table(name):
    return in_folder(lambda folder: flow.write(folder / name, flow.two_clusters(60)))


def word_problems(folder):
    rows = [{"question": f"{number} + 1?", "answer": f"#### {number + 1}"} for number in range(40)]
    llm.write_rows(folder / "train.jsonl", rows[:36])
    llm.write_rows(folder / "test.jsonl", rows[36:])
    llm.write_rows(
        folder / "pairs.jsonl",
        [{"question": row["question"], "chosen": row["answer"], "rejected": "0"} for row in rows],
    )


SETS = {
    "mnist": image.write_idx,
    "cifar10_small": image.write_pictures,
    "old_faithful": table("faithful.csv"),
    "magic_gamma": table("magic.csv"),
    "fsdd": fsdd,
    "nanopore_ecoli_r94": nanopore,
    "ptb": ptb,
    "gsm8k": word_problems,
    "tiny_shakespeare": lambda folder: saved(folder / "input.txt", word_lm.sentences(200)),
    "cmudict": in_folder(transformer.make),
    "multi30k": multi30k,
    "hymns": lyrics.write_book,
    "modis_ndvi": scene,
    "brisbane_radar": radar,
    "arid_actions": lambda folder: [
        video.write_set(folder / part, 3, seed) for seed, part in enumerate(("train", "test"))
    ],
    "collective_activity": group_activity.write_streets,
}
"""What `samplewise data NAME` would download."""

INPUTS = {
    "distilbert/distilgpt2": lambda folder: llm.save_model(folder, max_position_embeddings=1024),
    "facebook/dinov2-small": lambda folder: save_classifier(folder, "dinov2"),
    "google-t5/t5-small": save_t5,
    "chats.jsonl": lambda path: llm.write_rows(path, ({"messages": messages} for messages in llm.chats(60))),
    "digit.png": lambda path: Image.fromarray(image.stripes(1)[0][0]).save(path),
    "scans/": image.write_pictures,
    "examples/own_recipe.py": lambda path: saved(path, (ROOT / path).read_bytes()),
    "my_recipe.py": lambda path: shutil.copy(ROOT / "examples/own_recipe.py", path),
    "glob_0000.scp": htk,
    "pod5/": nanopore_files.write_run,
    "calls.bam": lambda path: Path("pod5/calls.bam").rename(path),
    "lines.txt": text(word_lm.sentences(8)),
    "words.txt": text("a b c\n"),
    "rows.csv": lambda path: flow.write(path, flow.two_clusters(5)),
    "recent/": scene,
    "new_annotations.txt": lambda path: shutil.copy("data/collective_activity/annotations/1_annotations.txt", path),
    "plain.txt": text(lyrics.song(0).replace("\n\n", "\n")),
    "songs/": lambda folder: lyrics.write_songs(folder, range(2)),
    "a.mp4": lambda path: video.write_video(path, video.drifting("up", np.random.default_rng(0))),
    "more_videos/": lambda folder: video.write_set(folder, 1),
}
"""What a page expects the reader to have. A folder with a hub model's name is loaded in its place."""

RUNS = dict.fromkeys(("runs/mnist", "runs/narrow", "runs/wide"), trained_run)
"""The runs that a page reads without having trained them."""

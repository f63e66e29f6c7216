"""For each recipe that holds examples out, data without splits whose examples are known by number.

An example is named by its place, so only its content tells that it is a copy, or that it has moved.
"""

import shutil

import numpy as np
from PIL import Image

from tests.formats import audio_files, nanopore_files, speech_files
from tests.formats.test_scenes import write_rows
from tests.formats.test_video_files import write_video
from tests.recipes.tiny import (
    acoustic,
    autoencoder,
    basecaller,
    flow,
    gan,
    group_activity,
    image,
    llm,
    lyrics,
    speech_speaker,
    transcribe,
    transformer,
    video,
)


def pictures(folder, numbers):
    for place, number in enumerate(numbers):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(8, 8), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "ab"[number % 2] / f"{place}.{'png' if place % 2 else 'bmp'}")
    return folder


def rows(folder, numbers):
    return flow.write(folder / "rows.csv", [np.random.default_rng(number).normal(size=2) for number in numbers])


def songs(folder, numbers):
    for place, number in enumerate(numbers):
        (folder / f"{place}.txt").write_text(lyrics.song(number), encoding="utf-8")
    return folder


def pairs(folder, numbers):
    return transformer.write_pairs(folder / "pairs.tsv", [(" ".join(str(n)), "x y") for n in numbers])


def sentences(folder, numbers):
    return autoencoder.write_sentences(folder / "lines.txt", [f"the word {' '.join(str(n))}" for n in numbers])


def videos(folder, numbers):
    for place, number in enumerate(numbers):
        direction = ["up", "left"][number % 2]
        write_video(folder / direction / f"{place}.avi", video.drifting(direction, np.random.default_rng(number), 6))
    return folder


def utterances(folder, numbers):
    spoken = [
        speech_files.speech(1, seed=number)[0]._replace(name=f"u{place:03}", speaker="ab"[number % 2])
        for place, number in enumerate(numbers)
    ]
    return speech_files.kaldi_folder(folder / "kaldi", spoken)


def recordings(folder, numbers):
    word = audio_files.WORDS[0]
    for place, number in enumerate(numbers):
        speech_files.saved(folder / f"{place}.wav", audio_files.wav_bytes(audio_files.sound(word, seed=number)))
    listed = "".join(f"{place}.wav,{word}\n" for place in range(len(numbers)))
    return speech_files.saved(folder / "all.csv", f"audio,text\n{listed}")


def reads(folder, numbers):
    for place, number in enumerate(numbers):
        read = nanopore_files.squiggle(nanopore_files.random_letters(40, number), number)
        nanopore_files.write_pair(folder / f"r{place}", read)
    return folder


def streets(folder, numbers):
    for place, number in enumerate(numbers, 1):
        action = 3 + 2 * (number % 2)
        boxes = [[1 + 10 * step, number, 100, number + 40, 200, action, action - 1, 0, 1] for step in range(3)]
        write_rows(folder / f"annotations/{100 + place}_annotations.txt", boxes, "\t")
    return folder


def questions(folder, numbers):
    """Each language recipe finds its own columns here."""
    answers = {"completion": "moo", "chosen": "moo", "rejected": "woof", "answer": "moo"}
    rows = ({"prompt": f"{number} the cow says?", **answers, "meta": {"Site": number // 5}} for number in numbers)
    return llm.write_rows(folder / "rows.jsonl", rows)


LANGUAGE = {
    "llm": llm.SMALL,
    "dpo": [],
    "grpo": ["--reward", "exact", "--batch", 2, "--group", 2, "--max-new-tokens", 2],
}
WRITERS = {
    "image": (pictures, image.SMALL),
    "gan": (pictures, [*gan.SMALL, "--samples", 20]),
    "flow": (rows, flow.SMALL),
    "lyrics": (songs, lyrics.SMALL),
    "transformer": (pairs, [*transformer.SMALL, "--max-length", 8]),
    "autoencoder": (sentences, autoencoder.SMALL),
    "video": (videos, video.SMALL),
    "acoustic": (utterances, acoustic.SMALL),
    "speech-speaker": (utterances, speech_speaker.SMALL),
    "transcribe": (recordings, transcribe.SMALL),
    "basecaller": (reads, basecaller.SMALL),
    "group-activity": (streets, group_activity.SMALL),
    **{recipe: (questions, flags) for recipe, flags in LANGUAGE.items()},
}


def write(recipe, folder, numbers):
    """Replace what the folder holds, and return the flags to train on it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    writer, flags = WRITERS[recipe]
    if recipe in LANGUAGE:
        model = folder.with_name("model")
        flags = [*flags, "--model", model if model.exists() else llm.save_model(model)]
    return ["--data", writer(folder, list(numbers)), *flags]

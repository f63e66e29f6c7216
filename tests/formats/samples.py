"""A small valid file for each parser, with a function that reads it to the end."""

import gzip
import io
import shutil
from pathlib import Path
from typing import NamedTuple

import kaldi_native_io as kio
import numpy as np
from PIL import Image

from samplewise.cli import config
from samplewise.formats.arrays import read_npy, read_npz
from samplewise.formats.bad_items import BadItems
from samplewise.formats.image.idx import read_idx
from samplewise.formats.image.image_sets import read_image_set
from samplewise.formats.image.images import read_image
from samplewise.formats.rasters import read_series
from samplewise.formats.speech import kaldi, mlf
from samplewise.formats.speech.audio import open_audio
from samplewise.formats.speech.audio_features import Extractor
from samplewise.formats.speech.speech_corpus import Corpus
from samplewise.formats.speech.speech_layout import files_around
from samplewise.formats.speech.speech_targets import States
from samplewise.formats.speech.transcripts import read_spoken
from samplewise.formats.tables import read_table
from samplewise.formats.video import collective, volleyball
from samplewise.formats.video.scenes import Window
from samplewise.formats.video.video_lists import read_video_list
from samplewise.recipes.image.settings import Settings
from samplewise.runs.checkpoints import Checkpoints
from tests.formats.audio_files import RATE, sound, wav_bytes
from tests.formats.raster_files import save_geotiff, save_netcdf
from tests.formats.speech_files import STATES, htk_part, kaldi_folder, saved, speech, write_table, write_targets
from tests.recipes.tiny.image import idx
from tests.support import ROOT

PIXELS = np.arange(72, dtype=np.uint8).reshape(2, 6, 6)
SPOKEN = speech(2, speakers=["zoé", "bob"])


class Sample(NamedTuple):
    path: Path
    read: object


def settings_in(path):
    values = config.values_from(config.read_toml(path), Settings, path)
    return config.to_toml("image", config.parse_flags(Settings, values, [], "samplewise"))


def table_in(path):
    table = read_table(path)
    assert np.isfinite(table.values).all()
    return table.names, table.values


def corpus_in(features):
    corpus = Corpus.labelled(files_around(features), States(STATES, len(STATES)), most_left_out=0)
    return [(corpus.features(number), corpus.targets(number)) for number in range(len(corpus))], corpus.speakers()


def htk_file(name):
    def make(folder):
        scp = htk_part(folder, "train", SPOKEN)
        return Sample(folder / name, lambda path: corpus_in(scp))

    return make


def kaldi_file(name, *, text=False):
    def make(folder):
        part = kaldi_folder(folder / "train", SPOKEN)
        if text:
            features = {each.name: each.features.round(1) for each in SPOKEN}
            write_table(kio.FloatMatrixWriter, part / "feats.ark", features, text=True)
            write_targets(part / "pdf.ark", {each.name: each.states for each in SPOKEN}, text=True)
        for scp in part.glob("*.scp"):
            scp.write_text(scp.read_text().replace(f"{part}/", ""))
            if name.endswith(".ark"):
                scp.unlink()
        return Sample(part / name, lambda path: corpus_in(part))

    return make


def transcribed(name):
    def read(path):
        bad = BadItems("utterances")
        spoken = read_spoken(path if path.suffix == ".csv" else path.with_name("wav.scp"), bad)
        bad.settle(len(spoken) + bad.count)
        return [(each.name, each.text, each.audio.read(RATE)) for each in spoken]

    def make(folder):
        for each, content in TRANSCRIBED.items():
            saved(folder / each, content)
        return Sample(folder / name, read)

    return make


def video_list(folder):
    for name in ("a.mp4", "b é.mp4"):
        saved(folder / name, "")
    path = saved(folder / "videos.csv", "path,label,split,group\na.mp4,run,train,1\nb é.mp4,sit,test,2\n")
    return Sample(path, read_video_list)


def annotations(layout, files, name):
    def make(folder):
        for each, content in files.items():
            saved(folder / each, content)
        return Sample(folder / name, lambda path: [list(each.clips(Window(3))) for each in layout.find(folder)])

    return make


def checkpoint_manifest(folder):
    shutil.copytree(ROOT / "tests/runs/version_1/checkpoints", folder, dirs_exist_ok=True)
    return Sample(folder / "step-000000006/manifest.json", lambda path: Checkpoints(folder).best())


def alone(name, content, read):
    return lambda folder: Sample(saved(folder / name, content), read)


def written(write, *arguments, **options):
    file = io.BytesIO()
    write(file, *arguments, **options)
    return file.getvalue()


def picture(kind):
    turned = Image.Exif()
    turned[0x0112] = 6
    options = {"exif": turned} if kind in ("png", "jpeg", "webp") else {}
    return alone(f"one.{kind}", written(Image.fromarray(PIXELS[0]).save, kind, **options), read_image)


def images_in(path):
    return [(part.images, part.labels) for part in read_image_set(path).values()]


TRANSCRIBED = {
    "call é.wav": wav_bytes(sound("ab")),
    "wav.scp": "call call é.wav\n",
    "segments": "one call 0 0.06\ntwo call 0.06 -1\n",
    "text": "one a\ntwo b é\n",
    "all.csv": 'audio,text,start,end\ncall é.wav,"Yes, é",0,0.06\ncall é.wav,b,0.06,\n',
}
MFCC = "--sample-frequency=8000\n--use-energy=false # as usual\n--frame-length=20\n--low-freq=40\n"
COLLECTIVE = {
    "annotations/1_annotations.txt": "1 10 20 30 80 5 4 7 1\n1 50 20 70 80 3 2 2 1\n2 15 20 35 80 5 4 7 1\n",
    "clips.csv": "sequence,frame,group_activity,split\n1,1,waiting,train\n1,2,walking,train\n",
}
VOLLEYBALL = {
    "videos/7/annotations.txt": "100.jpg l-pass 10 20 30 60 digging\n200.jpg r_set 50 20 30 60 standing\n",
    "tracks/7/100/100.txt": "3 10 20 40 80 99 0 1 0 moving\n3 11 20 41 80 100 0 1 0 moving\n",
}
CONFIG = 'data = "~/my données"\nuntil = "3 epochs"\nbatch = 64\nlr = 0.002\nchannels = [4, 8]\ncompile = "off"\n'

TEXT = {
    "config": alone("mine.toml", CONFIG, settings_in),
    "table": alone("rows.csv", 'name,length,wait\nZoé,3.6,79\n"A, B",-1.8,54\nDan,3e1,7\n', table_in),
    "HTK list": htk_file("train.scp"),
    "MLF": htk_file("train.mlf"),
    "state list": alone("state.list", "sil\né\nb\n", mlf.read_state_list),
    "Kaldi list": kaldi_file("feats.scp"),
    "Kaldi targets' list": kaldi_file("pdf.scp"),
    "utt2spk": kaldi_file("utt2spk"),
    **{name: transcribed(name) for name in ("wav.scp", "segments", "text", "all.csv")},
    "mfcc.conf": alone("mfcc.conf", MFCC, lambda path: Extractor.from_config(path, "mfcc")(sound("a"))),
    "video list": video_list,
    "Collective boxes": annotations(collective.LAYOUT, COLLECTIVE, "annotations/1_annotations.txt"),
    "Collective clips": annotations(collective.LAYOUT, COLLECTIVE, "clips.csv"),
    "Volleyball boxes": annotations(volleyball.LAYOUT, VOLLEYBALL, "videos/7/annotations.txt"),
    "Volleyball tracks": annotations(volleyball.LAYOUT, VOLLEYBALL, "tracks/7/100/100.txt"),
}
BINARY = {
    "IDX": alone("images", idx(PIXELS), read_idx),
    "gzipped IDX": alone("images.gz", gzip.compress(idx(PIXELS), mtime=0), read_idx),
    "npy": alone("one.npy", written(np.save, PIXELS), lambda path: np.array(read_npy(path))),
    "npz": alone("set.npz", written(np.savez, images=PIXELS, labels=[0, 1]), images_in),
    "mapped npz": alone("set.npz", written(np.savez_compressed, a=PIXELS), lambda path: read_npz(path, mapped=True)),
    "WAV": alone("one.wav", wav_bytes(sound("a")[:40]), lambda path: open_audio(path).read(RATE)),
    "HTK features": htk_file("train.chunk"),
    "Kaldi features": kaldi_file("feats.ark"),
    "Kaldi targets": kaldi_file("pdf.ark"),
    "Kaldi text features": kaldi_file("feats.ark", text=True),
    "Kaldi text targets": kaldi_file("pdf.ark", text=True),
    "checkpoint manifest": checkpoint_manifest,
    "CMVN": alone("cmvn.ark", "bob [\n 4 6 2\n 9 20 0 ]\n", lambda path: kaldi.read_cmvn(path, 2)),
    "GeoTIFF": lambda folder: Sample(save_geotiff(folder / "2020.tif", PIXELS[0], nodata=0), read_series),
    "NetCDF": lambda folder: Sample(
        save_netcdf(folder / "a.nc", {"ndvi": PIXELS.astype("i2")}, "NETCDF3_CLASSIC"), read_series
    ),
    **{kind: picture(kind) for kind in ("png", "jpeg", "bmp", "gif", "tiff", "webp", "ppm")},
}

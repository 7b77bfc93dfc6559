"""Batches recordings by duration for Whisper's feature extractor, and transcribes them.

python examples/speech.py FOLDER [--seconds 60] [--batches 5] [--model openai/whisper-tiny]

Debian's asterisk-core-sounds-en-wav puts real speech in /usr/share/asterisk/sounds/en.
"""

import argparse
import itertools

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import feedline as fl


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribes a folder of English speech.")
    parser.add_argument("folder")
    parser.add_argument("--seconds", type=float, default=60, help="in a batch, with its padding")
    parser.add_argument("--batches", type=int, help="stop after this many")
    parser.add_argument("--model", default="openai/whisper-tiny")
    arguments = parser.parse_args()

    processor = WhisperProcessor.from_pretrained(arguments.model)
    model = WhisperForConditionalGeneration.from_pretrained(arguments.model)
    extractor = processor.feature_extractor
    rate = extractor.sampling_rate

    files = fl.read(arguments.folder, format="audio", columns=["audio", "path"])
    seconds = fl.audio.durations(files)
    fits = seconds <= min(extractor.chunk_length, arguments.seconds)  # Whisper hears 30 s at once.
    print(
        f"{fits.sum()} of {len(files)} recordings fit, with {seconds[fits].sum():.0f} s of speech"
    )

    def with_features(batch: dict, rng: object) -> dict:
        features = extractor(batch["audio"], sampling_rate=rate, return_tensors="np")
        return {"features": features["input_features"], "path": batch["path"]}

    # Recordings of like duration have transcripts of like length, so a batch's decoding ends
    # together. The extractor pads each to 30 s, which is why the rows are limited too.
    loader = fl.Loader(
        fl.audio.decode(files.select(fits), rate=rate),
        fl.Budget(arguments.seconds, seconds[fits], max_rows=16),
        shuffle=True,
        collate=fl.Collate(pad_value=0),
        batch_map=with_features,
        framework="torch",
    )
    with loader, torch.no_grad():
        for batch in itertools.islice(loader, arguments.batches):
            tokens = model.generate(batch["features"], language="en", max_new_tokens=128)
            texts = processor.batch_decode(tokens, skip_special_tokens=True)
            for path, text in zip(batch["path"], texts):
                print(f"{path}:{text}")


if __name__ == "__main__":
    main()

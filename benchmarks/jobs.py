"""The headline figure of each whole job, as its benchmark leaves it for the page and the chart."""

import json
from typing import NamedTuple

from corpora import RESULTS

LABELS = {
    "deit": "Images: timm's DeiT recipe",
    "dino": "Images: DINO's ten views",
    "segmentation": "Images: segmentation",
    "shards": "Tar shards on a slow store",
    "stream": "Text: streaming tokenisation",
    "chats": "Text: packed fine-tuning",
    "speech": "Speech, resampled and padded",
    "clips": "Video: random clips",
}


class Job(NamedTuple):
    unit: str
    ours: float
    peer: str
    """The fastest other loader."""
    theirs: float


def record(name: str, job: Job) -> None:
    if name in LABELS:
        RESULTS.mkdir(parents=True, exist_ok=True)
        (RESULTS / f"job-{name}.json").write_text(json.dumps(job))


def recorded() -> dict[str, Job]:
    paths = {label: RESULTS / f"job-{name}.json" for name, label in LABELS.items()}
    return {label: Job(*json.loads(path.read_text())) for label, path in paths.items()}

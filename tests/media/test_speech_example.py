"""The example, with a pretrained Whisper on real speech."""

import re
import subprocess
import sys

import huggingface_hub
import pytest
from files import write
from recordings import SPEECH, needs_speech
from support import ROOT

pytestmark = pytest.mark.heavy
SAID = {
    "agent-loginok": "agent",
    "auth-thankyou": "thank you",
    "conf-onlyperson": "the only person in this conference",
}


@needs_speech
def test_whisper_understands_the_batches(tmp_path):
    try:
        huggingface_hub.hf_hub_download("openai/whisper-tiny", "config.json")
    except OSError:
        pytest.skip("needs openai/whisper-tiny")
    for name in *SAID, "demo-instruct":
        write(tmp_path / f"{name}.wav", (SPEECH / f"{name}.wav").read_bytes())
    command = [sys.executable, ROOT / "examples/speech.py", tmp_path, "--seconds", "5"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.startswith("3 of 4 recordings fit"), done.stderr
    for name, words in SAID.items():
        assert re.search(f"{name}.wav:.*{words}", done.stdout, re.IGNORECASE), done.stdout

"""The manual's examples and the demo run as a reader would run them."""

import collections
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import tokenizers
from files import encoded, idx, json_lines, write
from support import HANG_SECONDS, ROOT, launch, run_script

import feedline as fl

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
TUTORIAL = ROOT / "docs/tutorial.md"


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


WITH_EXAMPLES = [page for page in PAGES if examples(page) and page != TUTORIAL]
HEAVY = (
    r'(import |from |framework="|executor=")(accelerate|keras|lightning|paddle|ray|transformers)'
)
WITH_HEAVY = [page for page in WITH_EXAMPLES if re.search(HEAVY, examples(page))]
WITH_TORCH = [p for p in WITH_EXAMPLES if "torch" in examples(p) and p not in WITH_HEAVY]
STRICT = {"PYTHONWARNINGS": "error::UserWarning"}


@pytest.mark.parametrize("page", sorted({*WITH_EXAMPLES} - {*WITH_TORCH, *WITH_HEAVY}), ids=name_of)
def test_examples_run(page, tmp_path):
    run_script(tmp_path, examples(page), env=STRICT)


@pytest.mark.parametrize(
    "pages", [WITH_TORCH, pytest.param(WITH_HEAVY, marks=pytest.mark.heavy)], ids=["torch", "heavy"]
)
def test_examples_with_frameworks_run(pages, tmp_path):
    """Imports are slow, so these pages share a process. Each has its own folder and variables."""
    write(tmp_path / "README.md/houses.csv", "rooms,area,price\n3,71.5,210\n2,,150\n")
    for number in range(10):
        photo = encoded(skimage.data.chelsea())
        write(tmp_path / f"README.md/photos/{number % 2}/{number}.jpg", photo)
    folders = [tmp_path / name_of(page) for page in pages]
    for folder, page in zip(folders, pages):
        write(folder / "examples.py", examples(page))
    program = """
        import os, runpy, sys

        for folder in sys.argv[1:]:
            os.chdir(folder)
            runpy.run_path(f"{folder}/examples.py", run_name="__main__")
    """
    run_script(tmp_path, program, *folders, env=STRICT)


def test_the_tutorials_examples_run(tmp_path):
    run_script(tmp_path, examples(TUTORIAL), env=STRICT)


@pytest.mark.heavy
def test_the_tutorial_resumes_two_processes_exactly(tmp_path):
    run_script(tmp_path, examples(TUTORIAL), env=STRICT)
    text = TUTORIAL.read_text()
    program = re.search(r'^```python title="train.py"\n(.*?)^```', text, re.M | re.S)[1]
    write(tmp_path / "train.py", program)
    whole, resumed = (
        launch("torchrun", tmp_path / script, *arguments, cwd=tmp_path).stdout.splitlines()
        for script, *arguments in map(str.split, re.findall(r"^torchrun .* (train.*)", text, re.M))
    )
    assert len(whole) == 5 and resumed == whole[2:]
    weights = json.loads(whole[-1].removeprefix("step 100: weights "))
    assert weights == pytest.approx([0.12, 0.8], abs=0.01)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


FOR_CONTRIBUTORS = ["CONTRIBUTING.md", "docs/architecture.md", "docs/reference/stored-formats.md"]


@pytest.mark.parametrize("page", FOR_CONTRIBUTORS)
def test_the_files_that_contributors_are_sent_to_exist(page):
    named = re.findall(r"`([\w/]+\.(?:py|pyi|cpp|h))`", (ROOT / page).read_text())
    named = [name for name in named if name != "jpegint.h"]  # libjpeg-turbo's own
    folders = [ROOT / folder for folder in ("src/feedline", "native", "tests")]
    files = [path for folder in folders for path in folder.rglob("*.*")]
    assert named and [name for name in named if not any(f.match(name) for f in files)] == []


def demo(*arguments):
    command = [sys.executable, ROOT / "examples/demo.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS)


def test_the_demo_learns_and_resumes_exactly():
    done = demo()
    assert done.returncode == 0 and "weights equal" in done.stdout, done.stderr
    assert float(re.search(r"images: ([\d.]+)%", done.stdout)[1]) > 90


def test_the_demo_trains_on_a_folder_of_idx_files(tmp_path):
    assert "Give the Fashion-MNIST folder" in demo(tmp_path).stderr
    labels = np.arange(400, dtype=np.uint8) % 10
    images = (np.arange(784) % 10 == labels[:, None]).astype(np.uint8)
    write(tmp_path / "train-images-idx3-ubyte.gz", idx(images.reshape(-1, 28, 28)))
    write(tmp_path / "train-labels-idx1-ubyte", idx(labels))
    done = demo(tmp_path)
    assert "images: 100.0%" in done.stdout and "weights equal" in done.stdout, done.stderr


def test_the_image_example_learns(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for label, name in enumerate(["astronaut", "chelsea", "rocket"]):
        photo = getattr(skimage.data, name)()
        for index in range(50):
            crop = photo[index * 2 :, index * 4 :][:200, :200]
            write(tmp_path / f"{label}/{index}.jpg", encoded(crop))
    command = [sys.executable, ROOT / "examples/image_folder.py", tmp_path, "--size", "32"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert float(re.findall(r"([\d.]+)%", done.stdout)[-1]) > 90


def test_the_language_model_example_learns(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name, pattern in ("prose", "docs/*.md"), ("code", "src/feedline/plan/*.py"):
        texts = (text for path in ROOT.glob(pattern) for text in path.read_text().split("\n\n"))
        write(tmp_path / f"{name}.jsonl", json_lines({"text": text} for text in texts))
    command = [sys.executable, ROOT / "examples/language_model.py", "prose.jsonl", "code.jsonl"]
    pieces = [*map(chr, range(33, 127)), "<|endoftext|>", "th", "the"]
    vocabulary, merges = {piece: n for n, piece in enumerate(pieces)}, [("t", "h"), ("th", "e")]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    options = ["--weights", "3", "1", "--steps", "60", "--tokenizer", "tokenizer.json"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, cwd=tmp_path)
    losses = list(map(float, re.findall(r"loss ([\d.]+)", done.stdout)))
    assert losses and losses[-1] < losses[0] - 1, done.stderr
    assert (tmp_path / "build/tokens/code.jsonl.cache").exists()


TREEBANK = ROOT.parent / "shared/data/ud-ewt/en_ewt-ud-dev.conllu"


@pytest.mark.skipif(not TREEBANK.exists(), reason="needs the English Web Treebank")
def test_the_parser_recipe_on_a_real_treebank():
    recipes = {}
    exec(examples(ROOT / "docs/recipes.md"), recipes)
    ids = collections.defaultdict(lambda: len(ids))

    def sample(sentence):
        rows = [line.split("\t") for line in sentence.splitlines() if re.match(r"\d+\t", line)]
        words = [row[1] for row in rows]
        return (
            [ids[word] for word in words],
            [[ids[word[-n:]] for n in range(1, 5)] for word in words],
            [[ids[word[:n]] for n in range(1, 5)] for word in words],
            len(words),
            [ids[row[3]] for row in rows],
            [int(row[6]) for row in rows],
            1 / len(words),
        )

    samples = list(map(sample, TREEBANK.read_text("utf-8").strip().split("\n\n")))
    options = {"collate": recipes["parser_batch"], "framework": "torch", "with_info": True}
    seen = []
    for batch, info in fl.Loader(samples, 32, shuffle=True, **options):
        seen += info.ids.tolist()
        for row, index in enumerate(info.ids):
            expected, length = samples[index], batch[3][row]
            for field in range(3):
                assert batch[field][row, :length].tolist() == expected[field]
                assert (batch[field][row, length:] == -1).all()
            assert (length, batch[4][row].tolist(), batch[5][row].tolist()) == expected[3:6]
            assert batch[6][row] == np.float32(expected[6])
    assert sorted(seen) == list(range(2001))

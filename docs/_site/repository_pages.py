"""A MkDocs hook that adds the README, the examples and the other files outside docs/ to the site.

Links are written to work in the repository, and are redirected here to those pages.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
ADDED = {
    **{path: path.name for path in ROOT.glob("*.md")},
    **{path: f"examples/{path.stem}.md" for path in ROOT.glob("examples/*.py")},
    ROOT / "README.md": "index.md",
    ROOT / "LICENSE": "LICENSE.md",
}
SOURCES = {page: path for path, page in ADDED.items()}
LINK = re.compile(r"(?<=\]\()[^):#]+(?=[)#])")


def on_files(files, config):
    for path, page in ADDED.items():
        text = path.read_text("utf-8")
        if path.suffix != ".md":
            text = f"# {path.name}\n\n````{path.suffix[1:] or 'text'}\n{text}````\n"
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, page, config, files):
    place = DOCS / page.file.src_uri
    source = SOURCES.get(page.file.src_uri, place)

    def redirected(link):
        target = (source.parent / link[0]).resolve()
        target = DOCS / ADDED[target] if target in ADDED else target
        return Path(os.path.relpath(target, place.parent)).as_posix()

    return LINK.sub(redirected, markdown) if source.suffix == ".md" else markdown

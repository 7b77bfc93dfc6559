"""Files on the Hugging Face hub: their copies in its local cache, and their commits."""

import importlib
import os
import re
from typing import Any

from feedline.io.remote import Remote

_URL = re.compile(r"hf://(?:(dataset|space)s/)?([^/@]+)/([^/@]+)[/@]")


def local_copy(url: str, size: int, version: str) -> str | None:
    """The file in the hub's own cache, which names it by a hash of its contents."""
    if not (found := _URL.match(url)) or not (blob := version.rpartition(" ")[2]).isalnum():
        return None
    cache = os.environ.get("HF_HUB_CACHE")
    cache = cache or importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE
    repository = f"{found[1] or 'model'}s--{found[2]}--{found[3]}"
    path = os.path.join(os.path.expanduser(cache), repository, "blobs", blob)
    return path if os.path.isfile(path) and os.path.getsize(path) == size else None


def at_commit(remote: Remote, url: str) -> str | None:
    """The URL with a commit in place of its branch, so that what it names cannot change."""
    system: Any = remote.system
    if remote.protocol != "hf" or not hasattr(system, "_api"):
        return None
    path = system.resolve_path(url)
    if not hasattr(path, "repo_id"):  # A bucket has no commits.
        return None
    repository = path.repo_id if path.repo_type == "model" else f"{path.repo_type}s/{path.repo_id}"
    if (branch := f"{repository}@{path.revision}") not in remote.commits:
        info = system._api.repo_info(path.repo_id, repo_type=path.repo_type, revision=path.revision)
        remote.commits[branch] = info.sha
    return f"hf://{repository}@{remote.commits[branch]}/{path.path_in_repo}"

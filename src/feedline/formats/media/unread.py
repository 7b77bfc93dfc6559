"""Lets a decoder open local files itself, so that it reads only the parts that it needs."""

import copy
from typing import Any, cast

from feedline.datasets.node import Node
from feedline.datasets.source import Source
from feedline.formats.archives.tar import Shards
from feedline.formats.core.source import Files
from feedline.formats.media.named_files import ReadFiles


def left_unread(node: Node, field: Any) -> Node:
    """The same tree, in which `field` says where its bytes lie wherever that can be done.

    It stops at the user's functions, which must still be given bytes.
    """
    if transform := getattr(node, "transform", None):
        if isinstance(transform, ReadFiles) and transform.writes in (field, None):
            return node.inputs[0].transformed(transform.giving_paths())
        if transform.writes in (field, None):
            return node
        return left_unread(node.inputs[0], field).transformed(transform)
    if isinstance(node, Files) and isinstance(node.reader, Shards):
        files = copy.copy(node)
        files.reader = node.reader.giving_extents(field)
        return files
    if isinstance(node, Source) and node.keeps_samples:
        return node.with_inputs([cast(Source, left_unread(each, field)) for each in node.inputs])
    return node

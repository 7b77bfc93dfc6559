"""A Griffe extension that shows a docstring's lines of `name: text` as a table of arguments.

Several names may share a line, and an indented line continues the one above it.
"""

import re

import griffe

ARGUMENT = r"([a-z_]\w*(?:, \w+)*): (.*(?:\n +\S.*)*)\n?"
PARAGRAPH = re.compile(rf"(?<=\n\n)(?:{ARGUMENT})+")


class ArgumentTables(griffe.Extension):
    def on_object(self, *, obj, **others):
        if obj.docstring and (obj.is_function or obj.is_class):
            obj.docstring.value = PARAGRAPH.sub(table, obj.docstring.value)


def table(paragraph):
    rows = ["| Argument | Meaning |", "| --- | --- |"]
    for names, text in re.findall(ARGUMENT, paragraph[0]):
        text = " ".join(text.split())
        # Only ordinary words get a capital, and not such as `uint16`.
        text = re.sub(r"^[a-z]+(?=[ ',])", lambda word: word[0].capitalize(), text)
        rows.append(f"| `{names.replace(', ', '`, `')}` | {text} |")
    return "\n".join(rows) + "\n"

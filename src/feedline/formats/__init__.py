"""One file for each format that `fl.read` opens. Other packages add theirs as a `FileFormat`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.formats.core.plugins import FileFormat
else:
    # It is imported late, since it loads the plugins, whose own modules import this one.
    def __getattr__(name: str) -> Any:
        if name != "FileFormat":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from feedline.formats.core.plugins import FileFormat

        return FileFormat


__all__ = ["FileFormat"]

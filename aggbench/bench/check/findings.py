"""How a property fared, and how that is printed."""

from dataclasses import dataclass

from aggbench.analysis.text import paragraph

PASSED, FAILED, NOT_APPLICABLE, NOT_RUN = "passed", "FAILED", "not applicable", "not run"

_INDENT = " " * 16


@dataclass(frozen=True)
class Finding:
    """A failure has the smallest example found, and a hint. Otherwise `detail` is the reason."""

    name: str
    status: str
    detail: str = ""
    example: str = ""
    hint: str = ""

    def __str__(self) -> str:
        status = self.status.ljust(len(_INDENT))
        if self.status != FAILED:
            text = f"{self.name}: {self.detail}" if self.detail else self.name
            return paragraph(text, _INDENT, status)
        notes = {"example": self.example, "seen": self.detail, "hint": self.hint}
        lines = [
            paragraph(f"{key}: {text}", _INDENT + "    ", _INDENT + "  ")
            for key, text in notes.items()
            if text
        ]
        return "\n".join([paragraph(self.name, _INDENT, status), *lines])

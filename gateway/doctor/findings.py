"""What a check has to say."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "skipped", "warning", "failed"]
    check: str
    subject: str
    detail: str
    fix: str | None = None


def as_text(findings: list[Finding]) -> str:
    lines = []
    for finding in findings:
        status = finding.status if finding.status in ("ok", "skipped") else finding.status.upper()
        lines.append(f"{status:8}{finding.check:10}{finding.subject}: {finding.detail}")
        lines += [f"{'':8}{'fix':10}{finding.fix}"] if finding.fix else []
    # Some of these words are a backend's, and must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)

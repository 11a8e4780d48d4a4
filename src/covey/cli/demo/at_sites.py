"""`covey demo --sites`: a plan, which four sites with made-up rows answer by mailbox."""

import tempfile
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from covey import plans, sites
from covey.report import Block, Paragraph, Result, Section, Table

NAMES = ("north", "south", "east", "west")


@dataclass
class Demo(Result):
    """`sent` has what each site's audit log says, and `folder` all parties' files."""

    digest: str
    visits: int
    analyses: dict[str, Any]
    sent: dict[str, dict[str, int]]
    folder: str
    report: str
    title = "A study by mailbox"  # type: ignore[assignment]

    def blocks(self) -> list[Block]:
        opening = (
            "Four sites each hold a file of made-up patients. They approved the plan of the study "
            f"{self.digest[:12]}, and visited a shared folder {self.visits} times, one after "
            "another."
        )
        effect = self.analyses["effect"]
        header = ["site", "masked uploads", "bytes", "in the clear"]
        sent = Table(header, [[name, *each.values()] for name, each in self.sent.items()])
        return [
            Paragraph(opening),
            Section("What each site sent, by its own audit log", [sent]),
            Section(effect.title, [effect.main_table()]),
            Paragraph(
                f"The plan, the mailbox and each party's files are in {self.folder}. For a study "
                "of your own, see docs/study.md."
            ),
            Paragraph(f"The report is {self.report}", "strong"),
        ]


def run() -> Demo:
    folder = Path(tempfile.mkdtemp(prefix="covey-demo-"))
    (plan := folder / "plan.toml").write_bytes(
        (resources.files(__package__) / plan.name).read_bytes()
    )
    tables = plans.mock(plan, folder / "mock", sites=len(NAMES))
    (key, _), *pairs = (sites.keygen(folder / name) for name in ("hub", *NAMES))
    study = sites.new_study(
        folder / "study", key=key, plan=plan, sites=[public for _, public in pairs]
    )
    states, box = {name: folder / f"{name}-state" for name in NAMES}, folder / "box"
    while True:
        for (private, _), table, state in zip(pairs, tables, states.values(), strict=True):
            sites.run_site(
                study.path,
                key=private,
                data=table,
                approve=study.digest,
                mailbox=box,
                once=True,
                state=state,
            )
        progress = sites.run_study(study.path, key=key, mailbox=box, out=folder / "results")
        if progress.done:
            sent = {name: _sent(state) for name, state in states.items()}
            return Demo(
                study.digest,
                progress.rounds + 1,
                progress.analyses,
                sent,
                str(folder),
                str(progress.report),
            )


def _sent(state: Path) -> dict[str, int]:
    left = sites.read_audit(state).left
    masked = [each for each in left if each.kind == "masked"]
    return {
        "masked": sum(each.times for each in masked),
        "bytes": sum(each.bytes for each in masked),
        "clear": sum(each.times for each in left if each.kind == "clear"),
    }

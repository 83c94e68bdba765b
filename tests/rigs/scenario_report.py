"""`--scenario-report FILE`: how the tests on a GPU went, as a short Markdown file that its owner can send us."""

from pathlib import Path

# Of each failure: pytest's account, which ends with what safeserve last said.
_MOST_FAILURE_CHARACTERS = 3000


class ScenarioReport:
    def __init__(self, path):
        self.path, self.rows, self.failures, self.machine = Path(path), {}, [], "unknown"

    def pytest_runtest_logreport(self, report):
        """A test's fixtures add their facts as they end, so they come with the last of its three reports."""
        name = report.nodeid.partition("::test_")[2].partition("[")[0].replace("_", " ")
        facts, row = dict(report.user_properties), self.rows.setdefault(name, {"outcome": "passed", "seconds": 0})
        row |= facts | {"seconds": row["seconds"] + report.duration}
        self.machine = facts.get("machine", self.machine)
        if not report.passed:
            row["outcome"] = report.outcome.upper()
            self.failures += [(name, report.longreprtext[-_MOST_FAILURE_CHARACTERS:])] if report.failed else []

    def pytest_terminal_summary(self, terminalreporter):
        lines = ["# safeserve on a GPU", "", self.machine, ""]
        lines += ["| Scenario | Outcome | Launches | Failed at | Seconds |", "| --- | --- | --- | --- | --- |"]
        for name, row in self.rows.items():
            cells = [name, row["outcome"], row.get("launches", ""), row.get("stages", ""), round(row["seconds"])]
            lines.append(f"| {' | '.join(map(str, cells))} |")
        for row in self.rows.values():
            if measured := row.get("measurements"):
                lines += ["", "| Measurement | Real | Emulated |", "| --- | --- | --- |"]
                lines += [f"| {name} | {real} | {emulated} |" for name, (real, emulated) in measured.items()]
        for name, text in self.failures:
            lines += ["", f"## {name}", "", "````", text, "````"]
            lines += ["", self.rows[name].get("report", "").replace("\n## ", "\n### ").partition("\n")[2]]
        self.path.write_text("\n".join(lines).replace(f"{Path.home()}/", "~/") + "\n")
        terminalreporter.write_line(f"The report is in {self.path}. Please read it, and attach it to an issue.")

"""A study by mailbox, whose parties take turns in this process."""

import covey


class Network:
    """Each site has NAME.csv, or a folder NAME, in `data`. `plan` is the text of one, and `rules`
    are the study's."""

    def __init__(self, folder, data, plan=None, mailbox=None, **rules):
        self.folder, self.data, self.box = folder, data, mailbox or folder / "box"
        self._paths = {path.stem: path for path in sorted(data.iterdir())}
        self.names = list(self._paths)
        for name in ("hub", *self.names):
            covey.sites.keygen(folder / name)
        if plan is not None:
            rules["plan"] = self._written(plan)
        keys = [folder / f"{name}.pub" for name in self.names]
        self.key = folder / "hub.key"
        self.study = covey.sites.new_study(folder / "study", key=self.key, sites=keys, **rules)
        self.visits = 0

    def amend(self, plan=None, **changes):
        plan = plan and self._written(plan)
        self.study = covey.sites.change_study(self.study.path, key=self.key, plan=plan, **changes)
        self.names = list(self.study.sites)

    def state(self, name):
        return self.folder / f"{name}-state"

    def visit(self, name, **options):
        own = {"key": self.folder / f"{name}.key", "data": self._paths[name]}
        own |= {"state": self.state(name), "approve": self.study.digest, "mailbox": self.box}
        return covey.sites.run_site(self.study.path, once=True, **own | options)

    def all_visit(self):
        self.visits += 1
        return [self.visit(name) for name in self.names]

    def run(self, **options):
        given = {"key": self.key, "mailbox": self.box, "out": self.folder / "results"}
        return covey.sites.run_study(self.study.path, **given | options)

    def advance(self, visits=1):
        for _ in range(visits):
            self.all_visit()
            progress = self.run()
        return progress

    def finish(self):
        for _ in range(30):
            if (progress := self.advance()).done:
                return progress
        raise AssertionError(progress)

    def repeat(self, job):
        """Runs `job(sites)` after each round of visits, until it ends."""
        for _ in range(100):
            self.all_visit()
            given = {"key": self.key, "mailbox": self.box, "deadline": 0.001}
            try:
                with covey.sites.connect(self.study.path, **given) as sites:
                    return job(sites)
            except covey.sites.SiteError as error:
                assert "Waiting for" in str(error)
        raise AssertionError

    def latest(self, sender):
        return max(self.box.glob(f"*-{sender}-*.covey"), key=lambda path: path.name.split("-")[1])

    def _written(self, plan):
        (self.folder / "plan.toml").write_text(plan, "utf-8")
        return self.folder / "plan.toml"


def estimates(result):
    return [
        number for term in result["terms"].values() for number in (term["estimate"], term["se"])
    ]

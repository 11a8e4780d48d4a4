"""What a site with a plan computes: only the plan's requests, each only so often, on its
snapshot."""

from typing import Any

from covey.core.datasets.table import Table
from covey.core.errors import Refusal
from covey.data import ClientData, cohort_from_sql, read_table
from covey.data.digest import fingerprint
from covey.formats import Format
from covey.queries.rounds import Round
from covey.sites.planned.catalog import PlanCatalog, identity
from covey.sites.planned.snapshot import snapshot
from covey.sites.protocol import Protocol
from covey.sites.work import Work

# For each request, the hashes of the different things that it has been asked with. Under
# each digest of the study, the names of its rounds.
_ASKED = Format("covey asked", 1, dict[str, list[str]])


class PlannedWork(Work):
    catalog: PlanCatalog
    is_counting = True  # whether orders count against the plan's bounds: not in a rehearsal

    def check_data(self) -> None:
        self.describe({"part": None, "steps": []})

    def admit(self, protocol: Protocol, order: dict[str, Any]) -> None:
        """Counts the order against the plan's bounds. To answer the very same again shows nothing
        new, unless it is with fresh noise."""
        super().admit(protocol, order)
        if not self.is_counting:
            return
        study = self.catalog.study
        request: Any = getattr(protocol.entry.computation, "_request", None)
        if sorted(order["sites"]) != sorted(study.sites):
            raise Refusal("A plan's totals are over all its sites.")
        path = self.state.folder_of(study.origin) / "asked.json"
        asked = _ASKED.read(path) if path.exists() else {}
        rounds = {*asked.get(study.digest, ()), self.round}
        most_rounds = self.catalog.plan.most_rounds
        if len(rounds) > most_rounds:
            raise Refusal(
                f"The plan allows {most_rounds} rounds. To go on, amend it with a higher "
                "`most_rounds`."
            )
        asked[study.digest], rows = sorted(rounds), order["rows"]
        pairs = [(request, rows)]
        if isinstance(request, Round) and len(rows) == len(request.elements):
            pairs = [(part.query, [rows[part.data]]) for part in request.parts]
        noise = order["call"] if protocol.costs else None
        for position, (each, datasets) in enumerate(pairs):
            key, most = self._allowance(each, datasets, order["stage"])
            ask = fingerprint(
                [order["broadcast"]["hash"], datasets, position, each.settings(), noise]
            )
            if ask not in asked.setdefault(key, []):
                asked[key].append(ask)
            if len(asked[key]) > most:
                names = ", ".join(self.catalog.analyses_of(each))
                raise Refusal(
                    f"The plan allows no more rounds of {each.name} for {names}. It starts again "
                    "only after `covey study change --restart`."
                )
        _ASKED.write(path, asked)

    def _allowance(
        self, request: Any, datasets: list[dict[str, Any]], stage: int
    ) -> tuple[str, int]:
        """What the request is counted under, and how often it may be asked. With other sites or
        another snapshot, which take an amendment, the count starts again."""
        views = [list(map(self._view, rows["steps"])) for rows in datasets]
        uses = [self.catalog.uses(request, each) for each in views]
        if not uses or not all(uses):
            raise Refusal(f"The plan does not ask {request.name} of these rows.")
        most = min(sum(asked.request.most_asks for _, asked in each) for each in uses)  # type: ignore[attr-defined]
        steps = [list(map(identity, each)) for each in views]
        study = self.catalog.study
        rows = [sorted(study.sites), self.catalog.plan.rows_digest, study.settings["restarts"]]
        about = [identity(request), steps, stage, rows]
        return fingerprint(about), most

    def _parts(self) -> dict[str | None, Any]:
        plan, folder = self.catalog.plan, self.state.folder_of(self.catalog.study.origin)
        return {None: plan.clients_of(self._name, snapshot(plan, folder, self._rows))}

    def _rows(self) -> Table:
        plan, form = self.catalog.plan, dict(self._form)
        clients: ClientData
        if plan.sql is None:
            clients = self._read()
        else:
            schema = form.pop("schema")
            given = {name: value for name, value in form.items() if value is not None}
            cohort = cohort_from_sql(plan.sql, self._path, **plan.sql_options, **given)
            if not len(cohort):
                return Table.empty(plan.row_type)
            clients = read_table({self._name: cohort}, schema=schema)
        return plan.agreed(clients).pooled()._table

"""A statistic of your own: variance inflation factors, which show collinear terms in a formula.

`python variance_inflation.py` runs it in simulation. As a study's program, it runs at sites.
"""

from dataclasses import dataclass

import numpy as np

from covey import frame, queries, report

QUERIES = frame.MODEL_QUERIES  # the built-in ones that the sites approve with this program


@dataclass(frozen=True)
class CrossProducts(queries.Query):
    sends = "Sums of the products of the formula's columns"
    variables: frame.Frame

    def measure(self, rows, learned, means):
        x = self.variables.cases(rows, learned).matrix(means)
        return x.T @ x


@dataclass(kw_only=True)
class Inflation(frame.Findings):
    factors: dict[str, float]

    def subject(self):
        return "Variance inflation"

    def body(self):
        table = report.Table(["term", "factor"], [list(row) for row in self.factors.items()])
        return [table, report.Note("Above 5, the other terms explain most of a term.")]


@dataclass(frozen=True)
class VarianceInflation(frame.Analysis):
    """For each term of a formula like `age + bmi`, how much the others inflate its variance."""

    method = "variance_inflation"
    formula: str

    def uses(self):
        return [self.formula]

    def in_words(self):
        return f"Variance inflation factors of {self.formula}."

    def requests(self, cohort):
        variables = frame.Frame(self.formula).resolved(cohort.variables, cohort.client)
        return [*frame.frame_requests(cohort, variables), CrossProducts(variables)]

    async def run(self, cohort):
        model = await frame.model_frame(cohort, frame.Frame(self.formula))
        products = await model.ask(CrossProducts(model.frame), means=model.means)
        terms = [at for at, column in enumerate(model.design.columns) if column.factors]
        products = products[np.ix_(terms, terms)]
        factors = np.diag(np.linalg.inv(products)) * np.diag(products)
        names = [model.name_of(model.design.columns[at]) for at in terms]
        return Inflation(factors=dict(zip(names, factors.tolist(), strict=True)), flow=model.flow)


variance_inflation = VarianceInflation.function()

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    height, weight = rng.normal(1.7, 0.1, 300), rng.normal(75, 12, 300)
    table = {"site": np.arange(300) % 3, "height": height, "weight": weight}
    formula = "height + weight + I(weight / height ** 2)"
    print(variance_inflation(table, formula, client="site", min_rows=5))

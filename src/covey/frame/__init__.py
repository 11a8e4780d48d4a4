"""From a table to numbers: a cohort, R's model frame, and the summary of a column.

`read` gives the `Cohort` in a file, a data frame or real sites. A `Frame` names a model's variables
as text, and `model_frame` agrees on its levels with the clients and has the policy check it. A
query then gets each client's complete `Cases`. An `Analysis` puts it all behind one call. The names
load on first use.
"""

from typing import TYPE_CHECKING

from covey.core.checks import lazy_names

if TYPE_CHECKING:
    from covey.frame import cells, roles, summaries
    from covey.frame.analysis import Analysis
    from covey.frame.cohort import Cohort, Exclusion, Flow, read
    from covey.frame.design import Cases, Column, Design, Frame, Learned
    from covey.frame.events import EVENT_CODINGS
    from covey.frame.formulas.expressions import BOOLEAN_LEVELS, Expression
    from covey.frame.formulas.syntax import Node, parse, quoted, sides
    from covey.frame.models.effects import passes_alone
    from covey.frame.models.model import ModelFrame
    from covey.frame.models.outliers import columns_with_outliers, has_outliers, outlier_requests
    from covey.frame.models.settling import MODEL_QUERIES, analyse, frame_requests, model_frame
    from covey.frame.options import (
        Columns,
        FileOptions,
        Options,
        People,
        Rules,
        as_names,
        with_keywords,
    )
    from covey.frame.results import Findings, Limits
    from covey.frame.tables.ids import put_ids_away
    from covey.frame.tables.reading import Data, column_types, is_path, is_remote, read_columns
    from covey.frame.tables.site_tables import harmonised
    from covey.frame.tables.views import (
        Derived,
        Identified,
        Where,
        person_of,
        variables_of,
        visible_ids,
    )
    from covey.frame.terms import Category, NaturalSpline, Number, Term

__all__ = [
    "BOOLEAN_LEVELS",
    "EVENT_CODINGS",
    "MODEL_QUERIES",
    "Analysis",
    "Cases",
    "Category",
    "Cohort",
    "Column",
    "Columns",
    "Data",
    "Derived",
    "Design",
    "Exclusion",
    "Expression",
    "FileOptions",
    "Findings",
    "Flow",
    "Frame",
    "Identified",
    "Learned",
    "Limits",
    "ModelFrame",
    "NaturalSpline",
    "Node",
    "Number",
    "Options",
    "People",
    "Rules",
    "Term",
    "Where",
    "analyse",
    "as_names",
    "cells",
    "column_types",
    "columns_with_outliers",
    "frame_requests",
    "harmonised",
    "has_outliers",
    "is_path",
    "is_remote",
    "model_frame",
    "outlier_requests",
    "parse",
    "passes_alone",
    "person_of",
    "put_ids_away",
    "quoted",
    "read",
    "read_columns",
    "roles",
    "sides",
    "summaries",
    "variables_of",
    "visible_ids",
    "with_keywords",
]
_NAMES = {
    ".analysis": ["Analysis"],
    ".cohort": ["Cohort", "Exclusion", "Flow", "read"],
    ".design": ["Cases", "Column", "Design", "Frame", "Learned"],
    ".events": ["EVENT_CODINGS"],
    ".formulas.expressions": ["BOOLEAN_LEVELS", "Expression"],
    ".formulas.syntax": ["Node", "parse", "quoted", "sides"],
    ".tables.ids": ["put_ids_away"],
    ".models.effects": ["passes_alone"],
    ".models.model": ["ModelFrame"],
    ".models.outliers": ["columns_with_outliers", "has_outliers", "outlier_requests"],
    ".models.settling": ["MODEL_QUERIES", "analyse", "frame_requests", "model_frame"],
    ".options": [
        "Columns",
        "FileOptions",
        "Options",
        "People",
        "Rules",
        "as_names",
        "with_keywords",
    ],
    ".tables.reading": ["Data", "column_types", "is_path", "is_remote", "read_columns"],
    ".results": ["Findings", "Limits"],
    ".tables.site_tables": ["harmonised"],
    ".terms": ["Category", "NaturalSpline", "Number", "Term"],
    ".tables.views": ["Derived", "Identified", "Where", "person_of", "variables_of", "visible_ids"],
}
__getattr__, __dir__ = lazy_names(__name__, __all__, _NAMES)

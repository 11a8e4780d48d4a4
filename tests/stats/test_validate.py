import re

import numpy as np

from covey import stats


def test_the_interval_of_a_high_auc_stays_below_1():
    x = np.arange(40.0)
    table = {"site": np.arange(40) % 3, "x": x, "ill": np.isin(x, [18, *range(21, 40)]) * 1}
    fit = stats.glm(table, "ill ~ x", family="binomial", client="site")
    checked = stats.validate(table, fit, client="site")
    auc, se = checked["measures"]["auc"].values()
    reach = 1.959964 * se / (auc * (1 - auc))
    ends = 1 / (1 + np.exp(-np.log(auc / (1 - auc)) + np.array([reach, -reach])))
    shown = re.search(r"auc +\S+ \((\S+) to (\S+)\)", repr(checked)).groups()
    assert auc + 1.96 * se > 1 and np.allclose(np.float64(shown), ends, atol=0.006)

"""The runtimes of this machine, by name. Each takes `num_clients`."""

from functools import partial

import covey

RUNTIMES = {
    "reference": covey.runtime.reference,
    "local": partial(covey.runtime.local, workers=3),
    "lanes": partial(covey.runtime.local, lanes=4),
}

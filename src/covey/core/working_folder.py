"""Keeps `python -m covey` from importing what lies in the working folder, as the command `covey`
does not either. That folder may be a study which nobody has reviewed.

It is covey's first import, and needs only modules that Python has loaded by then.
"""

import os
import sys


def _is_starting_covey() -> bool:
    if sys.argv[:1] != ["-m"]:  # so it reads while Python looks for the module to run
        return False
    word = sys.orig_argv[-len(sys.argv)]  # the module's name, perhaps joined to the flag
    module = word.partition("m")[2] if word.startswith("-") else word
    return module.partition(".")[0] == "covey"


if _is_starting_covey() and sys.path[0] == os.getcwd() and not sys.flags.safe_path:
    del sys.path[0]

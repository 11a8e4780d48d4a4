"""What regressions share: likelihoods, one solver, their errors, and the result."""

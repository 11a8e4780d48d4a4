"""Who takes part in a round: sampling, sources of cohorts, and simulated devices."""

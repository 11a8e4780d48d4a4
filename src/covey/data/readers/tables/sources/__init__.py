"""Where rows come from: a reader for each format. All give chunks of Arrow arrays."""

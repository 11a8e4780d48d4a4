"""Reports as documents for a paper: Word and LaTeX."""

"""What analyses of the time to an event share: intervals of time, and who is at risk in them."""

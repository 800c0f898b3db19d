"""One decision per module. Pure: times and random numbers come in as arguments."""

"""One step as a graph of calls, and the tasks into which a plan turns it."""

"""The runtime: workers on Ray, and the scheduler that drives them through a plan."""

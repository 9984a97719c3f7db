"""`rlhf-ray import`: from the arguments of verl, OpenRLHF or TRL to a job that means the same, and a quote."""

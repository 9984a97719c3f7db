"""Plans a step of RLHF on a cluster. It imports neither torch, Ray nor `rlhf_ray`."""

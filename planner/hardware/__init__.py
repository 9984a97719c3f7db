"""Devices, their links, and clusters of them."""

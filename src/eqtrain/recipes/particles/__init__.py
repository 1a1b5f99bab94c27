"""Learned particle simulation, compatible with LagrangeBench (Toshev et al., 2023)."""

"""Parsing flags and YAML files into any dataclass. Nothing here knows what a run is."""

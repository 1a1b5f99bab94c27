"""Super-resolution at any scale with neural heat fields: Thera (Becker et al., 2023)."""

"""Speed, as ratios between contenders that take turns. Run `nox -s bench`."""

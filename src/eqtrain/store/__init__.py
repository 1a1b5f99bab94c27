"""What a run stores, and the files that hold it. `RunFolder` knows their names."""

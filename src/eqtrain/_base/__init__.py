"""What every other layer needs: errors, type aliases, leaf paths and the shape checker."""

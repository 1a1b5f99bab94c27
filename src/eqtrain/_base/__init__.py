"""What every other layer needs: errors, files, leaf paths and the shape checker."""

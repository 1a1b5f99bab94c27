"""Where arrays live: layouts over plain pytrees, and several processes."""

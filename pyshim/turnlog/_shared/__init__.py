"""What the shim and its neighbours both use. It knows only the public surface."""

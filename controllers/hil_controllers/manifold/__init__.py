"""The manifold method, which infers the 3D target from one slice at a time."""

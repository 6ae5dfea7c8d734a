"""Uses of a reverse model and its forward twin. Each is a client of the scorer and the engine in `ledom.inference`."""

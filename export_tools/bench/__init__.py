"""A bundle's speed and accuracy beside LeRobot's. `benchmarks/README.md` gives the method."""

"""Speed and accuracy of a bundle beside LeRobot. `docs/benchmark.md` gives the method."""

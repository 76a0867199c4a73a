"""What the mathematics stands on: arrays, linear algebra, random numbers, devices and threads."""

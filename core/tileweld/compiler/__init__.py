"""From a graph to an Executable: the driver, the memory plan, the program cache and the tuner."""

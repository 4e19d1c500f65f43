"""The front end: reads a module, with its annotations, into a graph."""

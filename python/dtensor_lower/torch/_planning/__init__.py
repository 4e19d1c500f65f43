"""Gives a program to the partitioner (`graph`, `schedules`), and takes back the plan's schedule (`steps`)."""

"""Gives a program to the partitioner (`graph`, `kept_plans`), and takes back the plan's schedule (`steps`)."""
